"""The code that `make test-gpu` measures with, at a tiny size and in host memory. No time is judged."""

import pytest

from bench.results import OURS, WrongResult
from bench.rows.gpu import MODELS, measure_on
from bench.scale import TINY
from kvpool.engine.copies.device import HostCopier


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_saves_and_loads_are_measured(model):
    assert [len(row.samples[OURS]) for row in measure_on("cpu", model, TINY)] == [TINY.rounds] * 2


@pytest.mark.parametrize("way", ["save", "load"])
def test_a_copy_that_moves_nothing_gets_no_speed(way, monkeypatch):
    monkeypatch.setattr(HostCopier, way, lambda *job: None)

    with pytest.raises(WrongResult):
        list(measure_on("cpu", MODELS[0], TINY))
