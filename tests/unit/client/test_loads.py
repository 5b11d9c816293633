"""The manager's searches and read leases, through a request's life and the engine's."""

import pytest

from kvpool.protocol import deadlines
from kvpool.protocol.messages import PoolInfo
from tests.unit.client.fake_engine import HYBRID, IDENTITY, FakeRequest, FakeScheduler, offer, pool_keys


@pytest.fixture
def scheduler():
    return FakeScheduler()


def search(scheduler, request_id="request"):
    return scheduler.manager.search(request_id, 0, lambda: 0)


def loading(scheduler):
    """Return a request that has leased two blocks."""
    request = scheduler.track(FakeRequest(9))
    keys = request.view.keys_at(0, 4, 8)
    scheduler.session.store(pool_keys(keys))
    scheduler.manager.start_load(request, keys)
    return request


def asking_peers(scheduler):
    scheduler.session.pool_info = PoolInfo(sharing=True)
    request = scheduler.track(FakeRequest(9))
    assert not search(scheduler)
    return request


def test_before_the_pool_is_open_a_request_does_not_wait():
    scheduler = FakeScheduler(opened=False)
    request = scheduler.track(FakeRequest(9))

    assert search(scheduler)
    assert request.search is None


def test_a_request_that_is_not_tracked_does_not_wait(scheduler):
    assert search(scheduler, "unknown")


def test_a_load_leases_head_first_and_gives_its_slots_in_the_engines_order(scheduler):
    request = scheduler.track(FakeRequest(9, HYBRID))
    keys = request.view.keys_at(1, 8) + request.view.keys_at(0, 4, 8)
    scheduler.session.store(pool_keys(keys))

    job = scheduler.manager.start_load(request, keys)

    assert scheduler.session.pinned == pool_keys([keys[1], keys[0], keys[2]])
    assert job.slots.tolist() == [scheduler.session.slots[key] for key in pool_keys(keys)]


def test_a_load_tells_the_sidecar_its_time_and_its_tokens(scheduler):
    request = loading(scheduler)
    scheduler.manager.end_search(request.view.request_id, 8)
    scheduler.clock.now += 0.25

    scheduler.manager.end_load(request, 2)

    assert (scheduler.session.counts["load_seconds"], scheduler.session.counts["tokens"]) == (0.25, 8)


@pytest.mark.parametrize(("failed", "hits", "misses"), [(False, 2, 0), (True, 0, 2)])
def test_a_load_is_counted_and_its_lease_released_when_it_ends(scheduler, failed, hits, misses):
    request = loading(scheduler)
    assert scheduler.manager.is_waiting()
    request.view.load_failed = failed

    scheduler.manager.end_load(request, 2)

    assert (scheduler.session.counts["hits"], scheduler.session.counts["misses"]) == (hits, misses)
    assert scheduler.session.leases == {}
    assert not scheduler.manager.is_waiting()


def test_a_load_that_has_lost_a_block_since_the_search_is_told_to_fail_and_holds_no_lease(scheduler):
    request = scheduler.track(FakeRequest(9))
    keys = request.view.keys_at(0, 4, 8)
    scheduler.session.store(pool_keys(keys[:1]))

    job = scheduler.manager.start_load(request, keys)

    assert (job.grant, len(job.slots)) == (None, 2)
    assert scheduler.session.leases == {}

    request.view.load_failed = True
    scheduler.manager.end_load(request, 2)
    assert scheduler.session.counts["misses"] == 2


def test_a_load_keeps_its_lease_past_its_request_and_apart_from_the_next_of_that_id(scheduler):
    aborted = loading(scheduler)
    (first_lease,) = scheduler.session.leases
    scheduler.manager.finish("request")
    loading(scheduler)
    assert len(scheduler.session.leases) == 2

    scheduler.manager.end_load(aborted, 2)

    assert len(scheduler.session.leases) == 1
    assert first_lease not in scheduler.session.leases


def test_admission_counts_the_misses_and_ends_the_search(scheduler):
    request = scheduler.track(FakeRequest(13))
    search(scheduler)

    scheduler.manager.end_search("request", 4)

    assert scheduler.session.counts["misses"] == 2
    assert request.search is None


def test_a_request_that_ends_while_it_searches_cancels_its_call(scheduler):
    asking_peers(scheduler)
    scheduler.clock.now += 0.5
    assert scheduler.manager.search_age("request") == 0.5

    scheduler.manager.finish("request")

    assert scheduler.session.counts["cancelled"] == 1
    assert not scheduler.manager.is_waiting()


def test_a_step_that_has_spent_its_budget_puts_the_other_searches_off_until_the_next(scheduler):
    scheduler.session.seconds_per_call = deadlines.SCHEDULER_STEP / 2
    for name in "abc":
        scheduler.track(FakeRequest(9, request_id=name))

    assert [search(scheduler, name) for name in "abc"] == [True, True, False]
    scheduler.manager.end_step()
    assert search(scheduler, "c")


def test_a_reset_ends_loads_and_searches_and_empties_the_pool(scheduler):
    loading(scheduler)
    scheduler.session.pool_info = PoolInfo(sharing=True)
    scheduler.track(FakeRequest(9, request_id="searching", text="other"))
    search(scheduler, "searching")

    scheduler.manager.reset()

    assert (scheduler.session.leases, scheduler.session.slots) == ({}, {})
    assert (scheduler.session.counts["hits"], scheduler.session.counts["cancelled"]) == (0, 1)
    assert not scheduler.manager.is_waiting()


def test_a_reset_while_the_weights_are_being_read_is_made_before_the_first_search(scheduler):
    loading(scheduler)
    starting = FakeScheduler(opened=False)

    starting.manager.reset()
    assert scheduler.session.slots
    starting.manager.open(scheduler.session, IDENTITY)

    assert not scheduler.session.slots


def test_a_retired_engine_finds_nothing_stores_nothing_and_names_no_model(scheduler):
    request = asking_peers(scheduler)
    copies, _ = scheduler.step(offer(request, 4))
    assert scheduler.manager.origin == "this model"

    scheduler.manager.retire()
    scheduler.report(copies)

    assert search(scheduler)
    assert request.search is None
    assert (scheduler.session.slots, scheduler.manager.origin) == ({}, None)
