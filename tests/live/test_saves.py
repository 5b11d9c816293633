"""The connector's saves against a real sidecar. The test takes the parts of the scheduler and the ranks."""

import itertools
import time
from unittest import mock

import pytest

from harness.support import eventually, hashes_of
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.saves import DeviceBlock, RequestSaves, Save, SaveQueue
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KeyMaker
from kvpool.protocol.layout import size_for
from kvpool.protocol.messages import Identity
from kvpool.session.session import Session

SLOTS, BLOCK_BYTES = 8, 64


class Scheduler:
    def __init__(self, sidecar):
        self.sidecar, self.saves = (
            sidecar,
            SaveQueue(ranks=2, next_job=itertools.count().__next__, clock=time.monotonic),
        )
        self.session = Session(sidecar.socket, engine=str(id(self)), identity=Identity("m", BLOCK_BYTES), deadline=30)
        self.saves.pool = PoolHandle(self.session, KeyMaker("m", BLOCK_BYTES), BLOCK_BYTES)
        eventually(lambda: self.session.attachment.connection)
        sidecar.post("/v1/reset")
        self._before = sidecar.get("/v1/stats")

    def step(self, *offers, handed_out=()):
        return self.saves.step(set(handed_out), offers, idle=False)

    def report(self, copies, *, ranks=2, failed=False):
        jobs = [each.job for each in copies]
        assert self.saves.take_reports(dict.fromkeys(jobs, ranks), jobs if failed else ()) == {}

    def run_out(self):
        eventually(lambda: self.report(self.step()[0]) or not self.saves.need_steps())
        self.session.barrier()

    def count(self, name):
        return self.sidecar.get("/v1/stats")[name] - self._before[name]


def offer(name, blocks):
    keys = hashes_of(name, len(blocks))
    return Save(
        RequestSaves(name, lambda keys: None), {key: DeviceBlock(at, blocks[at]) for at, key in enumerate(keys)}
    )


@pytest.fixture(scope="module")
def sidecar(module_fleet):
    sidecar = module_fleet.sidecar(size=size_for(SLOTS, BLOCK_BYTES))
    module_fleet.wait_ready()
    return sidecar


@pytest.fixture
def scheduler(sidecar):
    scheduler = Scheduler(sidecar)
    yield scheduler
    assert scheduler.count("leased") == 0
    scheduler.session.close()


def test_a_copy_is_flushed_when_one_of_its_blocks_is_handed_out_until_every_rank_has_reported(scheduler):
    (copy,), flush = scheduler.step(offer("a", [5, 6]), handed_out=[5, 6])
    scheduler.report([copy], ranks=1)

    assert flush == set(), "a step's own blocks are computed after it has flushed"
    assert scheduler.step(handed_out=[7]) == ([], set())
    assert scheduler.step(handed_out=[6]) == ([], {copy.job})
    assert scheduler.count("saved") == 0
    scheduler.report([copy], ranks=1)
    scheduler.run_out()
    assert scheduler.count("saved") == 2


def test_a_finished_requests_blocks_are_copied_before_the_step_that_takes_them(scheduler):
    scheduler.saves.offer_late([offer("a", [5, 6])])

    (copy,), flush = scheduler.step(handed_out=[6])

    assert (copy.blocks, flush) == ([5, 6], {copy.job})
    scheduler.report([copy])
    scheduler.run_out()


@pytest.mark.parametrize(("loss", "kept"), [("handed out", 2), ("cleared", 0)])
def test_a_failed_copy_is_made_again_from_the_blocks_that_are_left_and_the_others_are_counted(scheduler, loss, kept):
    copies, _ = scheduler.step(offer("a", [5, 6, 7]))
    if loss == "cleared":
        scheduler.saves.forget_device()
    else:
        scheduler.step(handed_out=[7])

    scheduler.report(copies, failed=True)
    scheduler.run_out()

    assert scheduler.count("saved") == kept
    eventually(lambda: scheduler.count("droppedSaves") == 3 - kept)


def test_a_save_that_finds_every_slot_leased_gets_one_later_and_is_not_counted(scheduler):
    first, _ = scheduler.step(offer("a", range(1, SLOTS + 1)))
    assert scheduler.step(offer("b", [20, 21])) == ([], set())

    scheduler.report(first)
    scheduler.run_out()

    assert (scheduler.count("saved"), scheduler.count("droppedSaves")) == (SLOTS + 2, 0)


def test_of_a_chain_longer_than_the_pool_the_head_stays_and_the_tail_is_counted_once(scheduler):
    scheduler.report(scheduler.step(offer("a", range(1, SLOTS + 4)))[0])
    scheduler.run_out()

    eventually(lambda: scheduler.count("droppedSaves"))
    assert (scheduler.count("saved"), scheduler.count("droppedSaves")) == (SLOTS, 3)


def test_a_slow_sidecar_costs_a_step_one_wait_and_the_other_saves_follow(scheduler):
    reserve = scheduler.session.reserve

    def slowly(*args, **named):
        time.sleep(deadlines.SCHEDULER_STEP)
        return reserve(*args, **named)

    with mock.patch.object(scheduler.session, "reserve", slowly):
        copies, _ = scheduler.step(*(offer(str(block), [block]) for block in (1, 2, 3)))
    scheduler.report(copies)
    scheduler.run_out()

    assert (len(copies), scheduler.count("saved")) == (1, 3)


def test_nothing_offered_before_a_reset_is_stored_after_it(scheduler):
    copies, _ = scheduler.step(offer("a", [1]))
    scheduler.saves.offer_late([offer("b", [2])])

    scheduler.saves.void()
    scheduler.report(copies)
    scheduler.run_out()

    assert scheduler.count("saved") == 0


def test_without_a_pool_a_shared_prefix_waits_once_and_is_counted_when_there_is_one(scheduler):
    pool, scheduler.saves.pool = scheduler.saves.pool, None
    offers = [offer("a", [1, 2]) for _ in range(100)]
    scheduler.step(*offers)
    assert sum(each.request_saves.open_saves for each in offers) == 1

    scheduler.step(handed_out=[2])
    scheduler.saves.pool = pool
    scheduler.run_out()

    assert (scheduler.count("saved"), scheduler.count("droppedSaves")) == (1, 1)
