"""Saves: what is copied, when a step must wait for a copy, and what is tried again or counted as dropped."""

import pytest

from kvpool.engine.scheduler.saves import MAX_ATTEMPTS
from kvpool.engine.scheduler.view import NULL_BLOCK
from kvpool.protocol import deadlines
from kvpool.protocol.messages import Checkpoint
from tests.unit.client.fake_engine import HYBRID, IDENTITY, FakeRequest, FakeScheduler, offer, pool_keys


@pytest.fixture
def scheduler():
    return FakeScheduler()


@pytest.fixture
def chat(scheduler):
    return scheduler.track(FakeRequest(16, HYBRID))


def keys_of(request, *ends):
    return pool_keys(request.view.keys_at(0, *ends))


def test_only_absent_blocks_are_copied_and_they_are_stored_once_every_rank_has_reported(scheduler, chat):
    scheduler.session.store(keys_of(chat, 4))

    copies, _ = scheduler.step(offer(chat, 12, 4, 8))
    assert [copy.blocks for copy in copies] == [[8, 12]]
    scheduler.report(copies, ranks=1)
    assert list(scheduler.session.slots) == keys_of(chat, 4)
    scheduler.report(copies, ranks=1)

    assert list(scheduler.session.slots) == keys_of(chat, 4, 8, 12)


def test_an_offer_of_present_blocks_copies_nothing_and_leaves_no_lease(scheduler, chat):
    scheduler.session.store(keys_of(chat, 4))

    assert scheduler.step(offer(chat, 4)) == ([], set())
    assert (scheduler.session.leases, scheduler.saves.need_steps()) == ({}, False)


def test_blocks_that_are_offered_between_two_steps_are_stored(scheduler, chat):
    scheduler.saves.offer_late([offer(chat, 4)])

    scheduler.save()

    assert list(scheduler.session.slots) == keys_of(chat, 4)


def test_the_sidecar_learns_which_save_is_a_checkpoint_and_that_each_is_tried_again(scheduler, chat):
    state = offer(chat, 16, group=1)
    state.checkpoint = Checkpoint(chat.saves.name, 1, 16, 2)

    scheduler.step(offer(chat, 4), state)

    assert scheduler.session.reserves == [(None, True), (state.checkpoint, True)]


def test_a_copy_that_fails_on_one_rank_is_not_stored_when_the_other_then_succeeds(scheduler, chat):
    copies, _ = scheduler.step(offer(chat, 4))

    scheduler.report(copies, ranks=1, failed=True)
    scheduler.report(copies, ranks=1)

    assert (scheduler.session.slots, scheduler.session.leases) == ({}, {})


def test_reports_on_other_jobs_are_given_back(scheduler, chat):
    (copy,), _ = scheduler.step(offer(chat, 4))

    assert scheduler.saves.take_reports({copy.job: 2, 99: 1}, ()) == {99: 1}


def test_a_step_waits_for_exactly_the_copies_whose_blocks_it_may_overwrite(scheduler, chat):
    (first, _), flush = scheduler.step(offer(chat, 4), offer(chat, 8), handed_out=[4, 8])
    assert flush == set()

    assert scheduler.step(handed_out=[4, 99]) == ([], {first.job})


def test_a_waiting_save_whose_block_is_handed_out_is_copied_before_the_step_writes(scheduler, chat):
    scheduler.saves.offer_late([offer(chat, 4)])

    (copy,), flush = scheduler.step(handed_out=[4])

    assert (copy.blocks, flush) == ([4], {copy.job})


def test_a_block_that_is_being_copied_is_not_reserved_again_unless_it_is_a_state(scheduler, chat):
    scheduler.step(offer(chat, 4), offer(chat, 4, group=1))
    other = scheduler.track(FakeRequest(16, HYBRID, request_id="other"))
    state = offer(other, 4, group=1)
    state.is_state = True

    scheduler.step(offer(other, 4))
    assert len(scheduler.session.reserves) == 2
    scheduler.step(state)
    assert len(scheduler.session.reserves) == 3


def test_a_key_with_no_device_block_is_dropped_and_never_copied(scheduler, chat):
    gone, kept = chat.view.keys_at(0, 4, 8)

    (copy,), _ = scheduler.step(chat.make_save({gone: NULL_BLOCK, kept: 7}))

    assert (copy.keys, copy.blocks) == ([kept], [7])
    assert scheduler.session.dropped == pool_keys([gone])


def test_nothing_past_the_lowest_limit_is_saved(scheduler):
    request = scheduler.track(FakeRequest(16), save_limit=12)
    keys = request.view.keys_at(0, 4, 8, 12, 16)
    assert scheduler.manager.keys_to_save(request, keys) == keys[:3]

    request.save_nothing_after(9)
    request.save_nothing_after(16)

    assert scheduler.manager.keys_to_save(request, keys) == keys[:2]


@pytest.mark.parametrize("fault", ["copy", "commit"])
def test_a_failed_save_is_made_again_after_a_pause_without_the_blocks_that_were_handed_out(scheduler, chat, fault):
    copies, _ = scheduler.step(offer(chat, 4, 8))
    scheduler.step(handed_out=[8])
    scheduler.session.loses_commits = fault == "commit"
    scheduler.report(copies, failed=fault == "copy")
    scheduler.session.loses_commits = False

    assert scheduler.step() == ([], set())
    scheduler.clock.now += 1
    scheduler.save()

    assert (list(scheduler.session.slots), scheduler.session.dropped) == (keys_of(chat, 4), keys_of(chat, 8))
    assert (scheduler.session.leases, scheduler.saves.need_steps()) == ({}, False)


def test_a_copy_that_fails_after_the_cache_was_cleared_is_dropped_and_not_made_again(scheduler, chat):
    copies, _ = scheduler.step(offer(chat, 4))
    scheduler.saves.forget_device()

    scheduler.report(copies, failed=True)
    scheduler.clock.now += 1

    assert scheduler.step() == ([], set())
    assert scheduler.session.dropped == keys_of(chat, 4)


def test_a_save_that_gets_no_slot_is_dropped_after_its_last_attempt_and_no_sooner_than_in_1_5_seconds(scheduler, chat):
    scheduler.session.is_full = True
    scheduler.step(offer(chat, 4))

    for _ in range(100):
        if scheduler.saves.need_steps():
            scheduler.clock.now += 1 / 16
            scheduler.step()

    assert len(scheduler.session.reserves) == MAX_ATTEMPTS
    assert scheduler.session.dropped == keys_of(chat, 4)
    assert 1.5 <= scheduler.clock.now < 2


def test_saves_wait_for_a_sidecar_that_is_away_while_their_blocks_last(scheduler, chat):
    scheduler.session.attachment.connection = None
    scheduler.step(offer(chat, 4, 8))
    scheduler.clock.now += 10 * deadlines.SIDECAR_AWAY
    scheduler.step(handed_out=[8])

    scheduler.session.attachment.connection = True
    scheduler.save()

    assert (list(scheduler.session.slots), scheduler.session.dropped) == (keys_of(chat, 4), keys_of(chat, 8))


def test_an_idle_engine_stops_stepping_for_a_sidecar_that_stays_away(scheduler, chat):
    scheduler.session.attachment.connection = None
    scheduler.step(offer(chat, 4), idle=True)
    assert scheduler.saves.need_steps()

    scheduler.clock.now += deadlines.SIDECAR_AWAY
    scheduler.step(idle=True)

    assert not scheduler.saves.need_steps()
    assert scheduler.session.dropped == keys_of(chat, 4)


def test_blocks_lost_before_the_pool_is_open_are_counted_once_it_is():
    scheduler = FakeScheduler(opened=False)
    scheduler.step(offer(scheduler.track(FakeRequest(8)), 4, 8))
    scheduler.saves.forget_device()

    scheduler.manager.open(scheduler.session, IDENTITY)

    assert scheduler.step() == ([], set())
    assert scheduler.session.counts["dropped"] == 2


def test_a_step_that_has_spent_its_budget_leaves_the_other_saves_to_the_next(scheduler, chat):
    scheduler.session.seconds_per_call = deadlines.SCHEDULER_STEP

    first, _ = scheduler.step(offer(chat, 4), offer(chat, 8))
    second, _ = scheduler.step()

    assert ([copy.blocks for copy in first], [copy.blocks for copy in second]) == ([[4]], [[8]])


def test_a_reset_stores_and_counts_nothing_and_a_copy_keeps_its_slots_until_it_ends(scheduler, chat):
    copies, _ = scheduler.step(offer(chat, 4))
    scheduler.saves.offer_late([offer(chat, 8)])

    scheduler.manager.reset()
    assert len(scheduler.session.leases) == 1
    scheduler.report(copies)
    scheduler.save()

    assert (scheduler.session.leases, scheduler.session.slots, scheduler.session.dropped) == ({}, {}, [])


def test_a_block_whose_copy_a_reset_discarded_is_saved_when_it_is_offered_again(scheduler, chat):
    scheduler.step(offer(chat, 4))
    scheduler.manager.reset()

    scheduler.save(offer(chat, 4))

    assert list(scheduler.session.slots) == keys_of(chat, 4)


def test_a_prefix_that_was_saved_in_parts_is_refreshed_as_a_whole_when_its_request_ends(scheduler, chat):
    scheduler.save(offer(chat, 8))
    scheduler.save(offer(chat, 4))

    scheduler.manager.finish("request")

    assert scheduler.session.pinned == keys_of(chat, 4, 8)
    assert (scheduler.session.leases, scheduler.session.counts["hits"]) == ({}, 0)


def test_claims_on_checkpoints_end_only_after_the_requests_last_save(scheduler, chat):
    state = offer(chat, 16, group=1)
    state.checkpoint = Checkpoint(chat.saves.name, 1, 16, 2)
    copies, _ = scheduler.step(state)

    scheduler.manager.finish("request")
    assert scheduler.session.ended_claims == []
    scheduler.report(copies)
    scheduler.step()

    assert scheduler.session.ended_claims == [chat.saves.name]
