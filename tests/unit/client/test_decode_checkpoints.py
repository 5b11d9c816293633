"""Which recurrent states of an answer are offered, and which of them count as checkpoints."""

import dataclasses

import pytest

from kvpool.engine.scheduler.checkpoints import DecodeCheckpoints, RecurrentState, obstacle
from kvpool.engine.scheduler.view import NULL_BLOCK, CacheGroup
from kvpool.protocol.messages import Checkpoint
from tests.unit.client.fake_engine import ATTENTION, DENSE, HYBRID, STATE, WINDOW, FakeRequest

TABLES = ([1, 2, 3, 4], [11, 12, 13, 14])


class Decoding:
    def __init__(self, prompt_tokens, cache=HYBRID, keep=2):
        self.request, self.checkpoints = FakeRequest(prompt_tokens, cache), DecodeCheckpoints(cache, keep=keep)
        self.checkpoints.admit(self.request)

    def reach(self, settled, *, tokens=None):
        self.request.num_settled_tokens, self.request.num_tokens = settled, tokens or settled + 1

    def offered(self, settled, *, tokens=None, tables=TABLES):
        self.reach(settled, tokens=tokens)
        return self.checkpoints.new_states(lambda request_id: tables).get("request", [])


def test_each_boundary_that_decoding_crosses_is_offered_once_and_none_of_the_prompt():
    decoding = Decoding(6)

    states = [state for settled in range(4, 14) for state in decoding.offered(settled)]

    assert states == [RecurrentState(group=1, block=12, position=8), RecurrentState(group=1, block=13, position=12)]


@pytest.mark.parametrize(
    ("settled", "tokens", "lookahead"),
    [(7, 10, 0), (9, 8, 0), (8, 9, 2)],
    ids=["its step is in flight", "drafts were computed past it", "its hash lags behind"],
)
def test_a_boundary_is_not_offered_before_it_is_committed(settled, tokens, lookahead):
    decoding = Decoding(6, dataclasses.replace(HYBRID, hash_lookahead_tokens=lookahead))

    assert decoding.offered(settled, tokens=tokens) == []
    assert decoding.offered(10) == [(1, 12, 8)]


def test_boundaries_that_are_prefilled_again_after_a_preemption_are_not_offered():
    decoding = Decoding(6)
    decoding.reach(0, tokens=10)

    decoding.checkpoints.admit(decoding.request)

    assert (decoding.offered(10), decoding.offered(12)) == ([], [(1, 13, 12)])


def test_a_state_is_offered_only_where_a_block_of_every_group_ends():
    decoding = Decoding(2, dataclasses.replace(HYBRID, groups=(CacheGroup(0, 6), STATE)))

    assert [decoding.offered(settled) for settled in (4, 6, 8, 12)] == [[], [], [], [(1, 13, 12)]]


def test_a_state_whose_block_is_gone_is_not_offered():
    assert Decoding(6).offered(8, tables=([1, 2], [11, NULL_BLOCK])) == []


def test_nothing_is_offered_or_marked_with_checkpoints_off():
    decoding = Decoding(6, keep=0)
    (key,) = decoding.request.keys_at(1, 8)

    assert decoding.offered(8) == []
    assert decoding.checkpoints.checkpoint_for(key, decoding.request, "7") is None


@pytest.mark.parametrize(("answered", "states"), [(True, [(1, 12, 8)]), (False, [])])
def test_the_last_steps_state_is_offered_unless_the_request_was_cut_off(answered, states):
    decoding = Decoding(6)
    decoding.reach(8)

    assert decoding.checkpoints.last_states("request", TABLES, answered=answered) == states
    assert decoding.offered(12) == []


def test_an_answer_that_ends_before_its_first_boundary_has_no_last_state():
    decoding = Decoding(6)
    decoding.reach(7)

    assert decoding.checkpoints.last_states("request", TABLES, answered=True) == []


def test_states_of_the_prompt_and_periodic_ones_are_no_checkpoints():
    decoding = Decoding(8, dataclasses.replace(HYBRID, retention_interval=16))

    marks = [
        decoding.checkpoints.checkpoint_for(key, decoding.request, "7")
        for key in decoding.request.keys_at(1, 8, 12, 16)
    ]

    assert marks == [None, Checkpoint("7", group=1, position=12, keep=2), None]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"groups": DENSE.groups}, "no Mamba layers"),
        ({"groups": (ATTENTION, STATE, WINDOW)}, "sliding windows"),
        ({"retention_interval": None}, "interval to 0."),
        ({"groups": (ATTENTION, dataclasses.replace(STATE, draft_tokens=4))}, "below 4"),
    ],
)
def test_an_engine_that_can_keep_no_checkpoints_is_told_why(changes, cause):
    assert cause in obstacle(dataclasses.replace(HYBRID, **changes))


def test_drafts_shorter_than_a_block_are_no_obstacle():
    assert obstacle(dataclasses.replace(HYBRID, groups=(ATTENTION, dataclasses.replace(STATE, draft_tokens=3)))) is None
