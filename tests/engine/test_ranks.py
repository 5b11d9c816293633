"""What each rank does by itself: it may be the only one whose copy fails, and it pins the pool at the right time."""

import re

import pytest

from harness.engine.nursery import prompt
from harness.support import eventually

pytestmark = pytest.mark.conformance

PROBES = "tests.engine.rank_probes"
ROUNDING = 1e-3


@pytest.mark.parametrize("model", ["window", "mamba2"])
def test_a_copy_that_fails_in_one_of_two_ranks_changes_no_output(fleet, engines, tmp_path, model):
    def prepare(process):
        process.call(f"{PROBES}:fail_copies_of_the_second_rank", str(tmp_path))

    def answer_afresh():
        assert engine.call("reset_prefix_cache")
        return engine.generate(text)

    sidecar, text = fleet.sidecar(), prompt(300, seed=1)
    engine = engines.engine(model, sidecar, prepare=prepare, tensor_parallel_size=2, enable_prefix_caching=True)
    engine.wait_attached()

    (tmp_path / "save").touch()
    cold, after_a_failed_save = engine.generate(text), answer_afresh()
    assert after_a_failed_save.cached > 200
    assert after_a_failed_save.matches(cold, ROUNDING)

    before = sidecar.get("/v1/stats")
    (tmp_path / "load").touch()
    assert answer_afresh().matches(cold, ROUNDING)

    assert not list(tmp_path.iterdir()), "both copies must have failed"
    eventually(lambda: sidecar.get("/v1/stats")["misses"] == before["misses"] + before["localHits"])
    assert sidecar.get("/v1/stats")["localHits"] == before["localHits"]
    assert answer_afresh().matches(after_a_failed_save, tolerance=0)


def test_a_rank_may_pin_the_pool_once_it_has_captured_its_graphs(fleet, engines):
    engine = engines.engine("dense", fleet.sidecar(), prepare=lambda process: process.call(f"{PROBES}:log_start_up"))

    assert re.findall("event: (.*)", engine.log()) == ["graphs captured", "may pin"]


@pytest.mark.vllm("<0.35")  # later releases refuse this themselves
def test_a_padded_page_that_is_several_blocks_to_the_kernel_is_refused(engines):
    process = engines.process()

    def refusal(**layer):
        return process.call(f"{PROBES}:refusal_of_pages", **layer)

    assert refusal(padded=True, kernel_blocks=1) is refusal(padded=False, kernel_blocks=2) is None
    assert "not in one piece" in refusal(padded=True, kernel_blocks=2)
