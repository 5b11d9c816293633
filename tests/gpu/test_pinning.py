"""How the pool is pinned, on the simulated GPU. Needs torch and numpy alone."""

import itertools
from types import SimpleNamespace

import pytest

from harness.gpu.pools import Pool
from harness.gpu.simulator import Gpu
from kvpool.engine.copies import pinning
from kvpool.engine.copies.cuda_driver import CudaDriver
from kvpool.engine.copies.pinning import Pinner

MIB = 1 << 20


@pytest.fixture
def gpu():
    with Gpu() as gpu:
        yield gpu


@pytest.fixture
def pinner(gpu):
    return Pinner(CudaDriver(0))


def test_all_of_the_pool_is_pinned_in_small_pieces_with_a_rest_after_each(gpu, pinner, monkeypatch):
    mapping, rests = Pool(100, MIB).mapping, []
    monkeypatch.setattr(pinning, "time", SimpleNamespace(monotonic=itertools.count().__next__, sleep=rests.append))

    pinner.pin(mapping, lambda: True)

    assert max(gpu.pinned.values()) == 8 * MIB
    assert (min(gpu.pinned), sum(gpu.pinned.values())) == (mapping.memory.ctypes.data, len(mapping.memory))
    assert rests == [2] * len(gpu.pinned)  # each piece took one tick


def test_a_piece_counts_as_pinned_only_once_it_is(gpu, pinner, caplog):
    mapping, gpu.pinnable_pieces = Pool(100, MIB).mapping, 3

    pinner.pin(mapping, lambda: True)

    assert pinner.pinned_end(mapping) == mapping.memory.ctypes.data + sum(gpu.pinned.values())
    assert pinner.pinned_end(Pool(1, MIB).mapping) == 0
    assert "cuMemHostRegister_v2 failed with CUDA error 2" in caplog.text


def test_nothing_is_pinned_where_a_batch_copy_would_fault_on_it(gpu, pinner):
    mapping, gpu.keeps_addresses = Pool(100, MIB).mapping, False

    pinner.pin(mapping, lambda: True)

    assert (gpu.pinned, pinner.pinned_end(mapping)) == ({}, 0)


def test_the_pins_last_as_long_as_the_mapping(gpu, pinner):
    mapping, asked = Pool(100, MIB).mapping, itertools.count()

    pinner.pin(mapping, lambda: next(asked) < 5)
    assert len(gpu.pinned) == 5

    del mapping
    assert gpu.pinned == {}
