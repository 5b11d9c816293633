"""A request's search for its prefix: in the local pool, and then at peers."""

import dataclasses

import pytest

from kvpool.engine.scheduler.search import Search
from kvpool.engine.scheduler.view import CacheGroup
from kvpool.protocol import deadlines
from kvpool.protocol.messages import PoolInfo
from tests.unit.client.fake_engine import DENSE, HYBRID, STATE, WINDOWED, FakeRequest, FakeScheduler, pool_keys


class Searching:
    def __init__(self, tokens, cache=DENSE, *, sharing=True):
        scheduler = FakeScheduler()
        self.clock, self.session = scheduler.clock, scheduler.session
        self.session.pool_info = PoolInfo(sharing=sharing)
        self.request = FakeRequest(tokens, cache)
        self.search = Search(scheduler.manager.pool, self.request, scheduler.manager.prefill, self.clock)
        self.keys = self.request.keys_at

    def place(self, *, here=(), at_peers=()):
        self.session.store(pool_keys(here))
        self.session.at_peers.update(pool_keys(at_peers))

    def advance(self, steps=1, *, start=0, match=0):
        """Return each step's answer. `match` is the hit that the engine finds among the listed keys."""
        return [self.search.advance(start, lambda: match) for _ in range(steps)]


def test_a_whole_local_hit_is_answered_at_once_and_asks_no_peer():
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4, 8, 12))

    assert engine.advance() == [True]
    assert engine.search.present == set(engine.keys(0, 4, 8, 12))
    assert engine.session.counts["locates"] == 0


def test_a_pool_that_does_not_share_answers_with_what_it_has():
    engine = Searching(13, sharing=False)
    engine.place(here=engine.keys(0, 4), at_peers=engine.keys(0, 8))

    assert engine.advance() == [True]
    assert engine.search.present == set(engine.keys(0, 4))


def test_a_prompt_shorter_than_a_block_asks_nobody():
    assert Searching(3).advance() == [True]


@pytest.mark.parametrize("has_partial_tails", [False, True])
def test_blocks_that_the_device_has_are_neither_found_nor_missed(has_partial_tails):
    engine = Searching(13, dataclasses.replace(DENSE, has_partial_tails=has_partial_tails))
    engine.place(here=engine.keys(0, 4, 12))

    assert engine.advance(start=8) == [True]
    assert engine.search.present == set(engine.keys(0, 12))


def test_blocks_that_the_device_loses_while_a_request_waits_are_looked_for():
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4, 8, 12))
    engine.advance(start=8)

    engine.advance(start=4)

    assert engine.search.present == set(engine.keys(0, 8, 12))


def test_a_fetch_begins_where_the_devices_blocks_end():
    engine = Searching(13)
    engine.place(at_peers=engine.keys(0, 4, 8, 12))

    engine.advance(2, start=4, match=8)

    assert engine.session.fetched == pool_keys(engine.keys(0, 8, 12))


def test_blocks_at_peers_are_fetched_and_held_until_the_search_is_closed():
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4), at_peers=engine.keys(0, 8, 12))

    assert engine.advance(3, match=12) == [False, False, True]
    assert engine.search.present == set(engine.keys(0, 4, 8, 12))
    assert list(engine.session.leases.values()) == [pool_keys(engine.keys(0, 4, 8, 12))]

    engine.search.close()
    engine.search.close()  # releases nothing twice
    assert (engine.session.leases, engine.session.counts["hits"]) == ({}, 0)


def test_the_engine_matches_among_the_listed_keys_but_only_local_ones_are_an_answer():
    engine, seen = Searching(9), []
    engine.place(at_peers=engine.keys(0, 4, 8))

    for _ in range(2):
        engine.search.advance(0, lambda: seen.append(set(engine.search.present)) or 8)

    assert seen == [set(engine.keys(0, 4, 8))]
    assert engine.search.present == set()


def test_a_block_behind_a_gap_is_not_fetched():
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4), at_peers=engine.keys(0, 12))

    assert engine.advance(2, match=4) == [False, True]
    assert engine.session.fetched == []


def test_a_request_that_waits_looks_locally_again_but_asks_peers_once():
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4))
    assert engine.advance(2) == [False, True]

    engine.session.reset()
    engine.place(here=engine.keys(0, 8))

    assert engine.advance() == [True]
    assert engine.search.present == set(engine.keys(0, 8))
    assert engine.session.counts["locates"] == 1


@pytest.mark.parametrize(("steps", "deadline"), [(1, deadlines.LOCATE), (2, deadlines.WHOLE_FETCH)])
def test_silent_peers_are_given_up_at_the_deadline_and_the_local_hit_remains(steps, deadline):
    engine = Searching(13)
    engine.place(here=engine.keys(0, 4), at_peers=engine.keys(0, 8, 12))
    engine.advance(steps, match=12)
    engine.session.peers_answer = False

    engine.clock.now = deadline - 0.01
    assert engine.advance() == [False]
    engine.clock.now = deadline
    assert engine.advance() == [True]

    assert engine.search.present == set(engine.keys(0, 4))
    assert engine.session.counts["cancelled"] == 1


def test_closing_a_search_cancels_its_call():
    engine = Searching(13)
    engine.advance()

    engine.search.close()

    assert engine.session.counts["cancelled"] == 1


@pytest.mark.parametrize(
    ("cache", "fetched"),
    [
        (WINDOWED, [(0, 4), (0, 8), (0, 12), (1, 12), (0, 16), (1, 16)]),
        (HYBRID, [(0, 4), (0, 8), (0, 12), (0, 16), (1, 16)]),
    ],
    ids=["window", "recurrent"],
)
def test_only_the_last_window_or_state_is_fetched_and_the_head_comes_first(cache, fetched):
    engine = Searching(17, cache)
    engine.place(at_peers=engine.keys(0, 4, 8, 12, 16) + engine.keys(1, 4, 8, 12, 16))

    engine.advance(2, match=16)

    assert engine.session.fetched == pool_keys([engine.keys(*block)[0] for block in fetched])


def test_a_hybrid_hit_is_whole_with_the_last_state_before_the_last_token():
    engine = Searching(12, HYBRID)
    engine.place(here=engine.keys(0, 4, 8) + engine.keys(1, 8))

    assert engine.advance() == [True]
    assert engine.search.outcome(8).misses == 0


@pytest.mark.parametrize(
    "changes",
    [{"hash_lookahead_tokens": 2}, {"groups": (CacheGroup(0, 8), STATE)}],
    ids=["the next hash lags behind", "the larger block is not full"],
)
def test_a_hit_is_whole_at_the_last_hash_where_a_block_of_every_group_ends(changes):
    engine = Searching(13, dataclasses.replace(HYBRID, **changes))
    engine.place(here=engine.keys(0, 4, 8) + engine.keys(1, 8))

    assert engine.advance() == [True]
    assert engine.search.outcome(8).misses == 0


def test_a_hit_that_ends_inside_a_block_fetches_that_part_of_it_in_every_group():
    engine = Searching(11, dataclasses.replace(HYBRID, hash_tokens=2, has_partial_tails=True))
    needed = engine.keys(0, 4, 8, 10) + engine.keys(1, 10)
    engine.place(at_peers=needed + engine.keys(1, 8))
    engine.request.partial_tail_end = 10

    assert engine.advance(3, match=10) == [False, False, True]
    assert engine.session.fetched == pool_keys(needed)
    assert engine.search.present == set(needed)


@pytest.mark.parametrize(("cache", "missing"), [(DENSE, 3), (WINDOWED, 3 + 2), (HYBRID, 3 + 1)])
def test_the_misses_are_the_blocks_that_a_whole_hit_would_have_loaded_besides(cache, missing):
    engine = Searching(21, cache, sharing=False)
    engine.advance(start=4)

    assert engine.search.outcome(4).misses == missing


@pytest.mark.parametrize("cache", [DENSE, WINDOWED, HYBRID])
def test_the_sizing_curve_gets_the_blocks_of_full_attention_that_the_device_lacks(cache):
    engine = Searching(21, cache, sharing=False)
    engine.advance(start=4)

    _, asked, found = engine.search.outcome(4)

    assert ([key.tobytes() for key in asked], found) == (pool_keys(engine.keys(0, 8, 12, 16, 20)), 1)
