"""Which side of a split saves a prompt, and what prefill demotes once decode has pulled."""

import dataclasses

import pytest

from kvpool.engine.scheduler.manager import MAX_AWAITED_PULLS
from kvpool.engine.scheduler.prefill_decode import PrefillDecodeSide
from kvpool.protocol.messages import PoolInfo
from tests.unit.client.fake_engine import DENSE, HYBRID, FakeRequest, FakeScheduler, offer, pool_keys

PREFILL, DECODE = {"do_remote_decode": True}, {"do_remote_prefill": True}


def saves_prompt(params, request, decode_share):
    return bool(PrefillDecodeSide(params).own_part(request.keys_at(0, 4), request, decode_share))


@pytest.mark.parametrize("lookahead", [0, 1])
def test_under_keeper_exactly_one_side_saves_each_prompt_even_if_prefill_saw_a_token_less(lookahead):
    cache, cut = dataclasses.replace(DENSE, hash_lookahead_tokens=lookahead), 11 + lookahead
    outcomes = {
        (
            saves_prompt(PREFILL, FakeRequest(cut, cache, text=text), 0.5),
            saves_prompt(DECODE | {"remote_num_tokens": cut}, FakeRequest(cut + 1, cache, text=text), 0.5),
        )
        for text in range(30)
    }

    assert outcomes == {(True, False), (False, True)}


@pytest.mark.parametrize(("params", "decode_share"), [(PREFILL, None), (DECODE, None), (DECODE, 0.0), (None, 1.0)])
def test_without_the_side_rule_or_a_split_the_prompt_is_saved(params, decode_share):
    assert saves_prompt(params, FakeRequest(8), decode_share)


def test_the_side_that_leaves_the_prompt_still_saves_its_states_and_its_answer():
    request = FakeRequest(8, HYBRID)
    prompt, others = request.keys_at(0, 4, 8), request.keys_at(1, 8) + request.keys_at(0, 12)

    assert PrefillDecodeSide(PREFILL).own_part(prompt + others, request, 1.0) == others


@pytest.mark.parametrize(("params", "saved"), [(PREFILL, False), (DECODE, True)])
def test_where_decode_nodes_have_all_the_capacity_only_decode_saves_the_prompt(params, saved):
    scheduler = FakeScheduler()
    scheduler.session.pool_info = PoolInfo("keeper", decode_share=1.0)
    request = scheduler.track(FakeRequest(8), params)

    assert bool(scheduler.manager.keys_to_save(request, request.view.keys_at(0, 4, 8))) == saved


@pytest.mark.parametrize(("prompt", "prefilled"), [(8, 7), (7, 100)])
def test_decode_saves_each_block_past_the_prompt_that_both_sides_have(prompt, prefilled):
    side, request = PrefillDecodeSide(DECODE | {"remote_num_tokens": prefilled}), FakeRequest(prompt)
    almost_no_share = 1e-9

    assert side.own_part(request.keys_at(0, 4, 8), request, almost_no_share) == request.keys_at(0, 8)


@pytest.mark.parametrize("prompt", [3, 8])
def test_a_request_that_has_no_hash_yet_still_saves_its_answer(prompt):
    request = FakeRequest(3)
    request.num_prompt_tokens = prompt
    answer = request.keys_at(0, 12)

    assert PrefillDecodeSide(PREFILL).own_part(answer, request, 1.0) == answer


def test_a_side_keeps_to_its_first_decision():
    side, request = PrefillDecodeSide(PREFILL), FakeRequest(8)
    side.own_part(request.keys_at(0, 4), request, 1.0)

    assert side.own_part(request.keys_at(0, 8), request, None) == []


def test_decode_pulls_only_until_nixl_has_started():
    params = dict(DECODE)
    side = PrefillDecodeSide(params)
    assert side.will_pull

    params["do_remote_prefill"] = False

    assert (side.will_pull, side.is_decode) == (False, True)


def test_prefill_that_pulls_an_earlier_turn_back_is_still_prefill():
    side = PrefillDecodeSide(PREFILL | DECODE)

    assert (side.is_prefill, side.is_decode, side.will_pull) == (True, False, False)


def prefilling(scheduler):
    request = scheduler.track(FakeRequest(12), PREFILL)
    scheduler.manager.await_pull(request)
    return request


def test_the_pull_demotes_each_newly_saved_block_once_whether_its_save_ends_before_or_after():
    scheduler = FakeScheduler()
    request = prefilling(scheduler)
    present, early, late = pool_keys(request.view.keys_at(0, 4, 8, 12))
    scheduler.session.store([present])
    scheduler.save(offer(request, 4, 8))
    copies, _ = scheduler.step(offer(request, 12))
    scheduler.manager.finish("request")
    assert scheduler.session.demoted == []

    scheduler.manager.note_pulled("request")
    assert scheduler.session.demoted == [early]
    scheduler.report(copies)
    scheduler.manager.note_pulled("request")

    assert scheduler.session.demoted == [early, late]


def test_what_decode_saved_is_no_spare_when_its_answer_is_pulled_back():
    scheduler = FakeScheduler()
    request = scheduler.track(FakeRequest(12), DECODE)
    scheduler.manager.await_pull(request)
    scheduler.save(offer(request, 4))

    scheduler.manager.note_pulled("request")

    assert scheduler.session.demoted == []


def test_the_oldest_request_that_is_never_pulled_is_forgotten():
    scheduler = FakeScheduler()
    scheduler.save(offer(prefilling(scheduler), 4))
    for number in range(MAX_AWAITED_PULLS):
        scheduler.manager.await_pull(scheduler.track(FakeRequest(1, request_id=str(number)), PREFILL))

    scheduler.manager.note_pulled("request")

    assert scheduler.session.demoted == []
