"""The worker's promises to vLLM, in host memory and on the simulated GPU."""

import dataclasses
import threading

import numpy as np
import pytest

from harness.gpu.pools import Pool
from harness.gpu.rank import Rank
from harness.gpu.simulator import Gpu
from kvpool.engine.copies import device

BLOCKS, SLOTS = [5, 2, 3], [1, 3, 2]


@pytest.fixture(params=["host", "simulated"])
def gpu(request, monkeypatch):
    if request.param == "host":
        yield None
        return
    with Gpu() as gpu:
        monkeypatch.setattr(device, "copier_for", lambda *_: gpu.copier())
        yield gpu


@pytest.fixture
def rank(gpu):
    rank = Rank([2, 2, 2])
    for pages in rank.pages:
        pages.fill_(-1)  # not a number, in any type
    with rank.attach(Pool(4, rank.part.min_slot_bytes).fill_with_noise()):
        yield rank


def fail(*arguments):
    raise RuntimeError("broken")


def after_the_copy(rank, action):
    load = rank.worker.jobs._copier.load
    rank.worker.jobs._copier.load = lambda *arguments: (load(*arguments), action())


FAULTS = {
    "no grant": lambda rank, job: setattr(job, "grant", None),
    "no mapping": lambda rank, job: setattr(rank.worker.jobs._attachment, "mapping", None),
    "retired": lambda rank, job: rank.weights.note_change(),
    "another slot size": lambda rank, job: setattr(job, "block_bytes", 2 * job.block_bytes),
    "too few slots": lambda rank, job: setattr(job, "slots", job.slots[:-1]),
    "a slot past the pool": lambda rank, job: setattr(job, "slots", job.slots + 1),
    "a slot of another grant": lambda rank, job: setattr(job, "slots", job.slots - 1),
    "a grant past the pool": lambda rank, job: setattr(
        job, "grant", dataclasses.replace(job.grant, slots=job.slots + 9)
    ),
    "a lease that ended before": lambda rank, job: rank.pool.generations.fill(9),
}
LOAD_FAULTS = FAULTS | {
    "a lease that ended during the copy": lambda rank, job: after_the_copy(rank, lambda: rank.pool.generations.fill(9)),
    "a plan that fails": lambda rank, job: setattr(rank.worker.jobs._planner, "load", fail),
    "a copy that fails midway": lambda rank, job: after_the_copy(rank, fail),
}


@pytest.mark.parametrize("fault", LOAD_FAULTS)
def test_a_failed_load_leaves_zeros_in_its_blocks_and_no_others(rank, fault):
    job = rank.transfer(SLOTS)
    LOAD_FAULTS[fault](rank, job)

    assert not rank.load(BLOCKS, job)

    expected = np.full(rank.pages[0].shape, -1)
    expected[BLOCKS] = 0
    assert all(np.array_equal(pages.numpy(), expected) for pages in rank.pages)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_save_that_cannot_be_made_writes_nothing(rank, fault):
    job, before = rank.transfer(SLOTS), rank.pool.rows.copy()
    FAULTS[fault](rank, job)

    assert not rank.save(BLOCKS, job)

    assert np.array_equal(rank.pool.rows, before)


@pytest.mark.parametrize("gpu", ["simulated"], indirect=True)
def test_a_save_has_the_bytes_of_the_work_before_it_and_none_of_the_work_after_its_wait(gpu, rank):
    gpu.compute.queue.append(lambda: [pages.fill_(7) for pages in rank.pages])

    rank.worker.submit_store(1, rank.pointers(BLOCKS), rank.transfer(SLOTS))
    rank.worker.wait({1})
    for pages in rank.pages:
        pages.zero_()

    assert (rank.pool.rows[SLOTS] == 7).all()
    assert len(gpu.batches) == 1


@pytest.mark.parametrize("gpu", ["simulated"], indirect=True)
def test_the_pool_is_pinned_only_once_vllm_has_captured_its_graphs(gpu, rank, monkeypatch):
    pinned_before = []
    monkeypatch.setattr(rank.worker.jobs._may_pin, "wait", lambda: pinned_before.append(len(gpu.pinned)))

    rank.worker.jobs._prepare(rank.pool.mapping, threading.Event())

    assert pinned_before == [0]
    assert sum(gpu.pinned.values()) == len(rank.pool.mapping.memory)
