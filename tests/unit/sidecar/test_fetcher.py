import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest

from harness.support import eventually
from kvpool.protocol import deadlines
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.fetch import fetcher as fetcher_module
from kvpool_sidecar.fetch.fetcher import Fetcher, FetchRequest
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import BLOCK_BYTES, PATIENCE, Inbox, ListedSource, SmallPool


@pytest.fixture(autouse=True)
def no_piece_is_late(monkeypatch):
    monkeypatch.setattr(deadlines, "FETCH_PROGRESS", PATIENCE)


class Fetching:
    def __init__(self, source, slots=8):
        self.pool, self.counters, self.progress = SmallPool(slots), StatCounters(), []
        self.fetcher, self.ended = Fetcher(self.pool, source, self.counters), Inbox()

    def request(self, *blocks):
        pool_id, deadline = self.pool.header.pool_id, time.monotonic() + PATIENCE
        return FetchRequest(pool_id, keys(*blocks), lambda: self.progress.append(True), deadline=deadline)

    def start(self, request):
        assert self.fetcher.fetch(request, then=lambda: self.ended(self.pool.usage().leased))

    def fetch(self, *blocks):
        """Return how many slots were leased when the fetch ended."""
        self.start(self.request(*blocks))
        return self.ended.next()


def test_only_missing_blocks_are_read_head_first_and_all_stay_leased_until_the_caller_has_them():
    source = ListedSource({1, 2}, {4, 5})
    fetching = Fetching(source)
    fetching.pool.save(3)

    assert fetching.fetch(1, 2, 3, 4, 5) == 5

    assert source.reads == [(0, [1, 2]), (1, [4, 5])]
    assert (len(fetching.progress), fetching.counters[Stat.FETCHED_BYTES]) == (1, 4 * BLOCK_BYTES)
    eventually(lambda: not fetching.pool.usage().leased)


def test_fetched_blocks_are_reported_as_spares():
    fetching = Fetching(ListedSource({1}))
    pool_id = fetching.pool.start_reports()
    fetching.pool.take_report(pool_id)

    fetching.fetch(1)

    assert fetching.pool.take_report(pool_id)[0].spare.tolist() == keys(1).tolist()


def test_nothing_past_a_gap_is_read():
    source = ListedSource({1, 3})

    Fetching(source).fetch(1, 2, 3)

    assert source.reads == [(0, [1])]


def test_a_fetch_never_evicts_its_own_blocks():
    fetching = Fetching(ListedSource({1, 2}, {3, 4}), slots=4)
    fetching.pool.save(9)
    fetching.pool.hold(9)

    fetching.fetch(1, 2, 3, 4)

    assert fetching.pool.resident == {9, 1, 2, 3}


def test_nothing_is_evicted_for_a_block_that_its_owner_has_lost():
    source = ListedSource({1, 2})
    source.gone = {2}
    fetching = Fetching(source, slots=2)
    fetching.pool.save(9)

    fetching.fetch(1, 2)

    assert fetching.pool.resident == {9, 1}


def test_a_piece_that_is_not_proven_is_not_committed_and_the_next_owner_is_tried():
    source = ListedSource({1, 2}, {1}, outcome=lambda owner, blocks: owner == 1)
    fetching = Fetching(source)

    assert fetching.fetch(1, 2) == 1

    assert source.reads == [(0, [1, 2]), (1, [1])]
    assert fetching.pool.resident == {1}


def test_a_late_piece_keeps_its_slots_until_it_has_ended_and_is_never_committed():
    late = Future()
    fetching = Fetching(ListedSource({1, 2}, outcome=lambda owner, blocks: late))
    assert fetching.fetch(1, 2) == 2
    assert not fetching.pool.take_out_of_service()

    late.set_result(True)

    assert (fetching.pool.usage().leased, fetching.pool.resident) == (0, set())


def test_two_fetches_of_one_piece_share_a_read():
    reading, done = threading.Event(), threading.Event()
    source = ListedSource({1, 2}, outcome=lambda owner, blocks: reading.set() or done.wait(PATIENCE))
    fetching = Fetching(source)
    fetching.start(fetching.request(1, 2))
    assert reading.wait(PATIENCE)
    located, locate = threading.Event(), source.locate
    source.locate = lambda wanted: located.set() or locate(wanted)
    fetching.start(fetching.request(1, 2))
    assert located.wait(PATIENCE)

    done.set()

    assert [fetching.ended.next(), fetching.ended.next()] == [2, 2]
    assert source.reads == [(0, [1, 2])]


def test_a_cancelled_fetch_reads_no_further_piece():
    def cancel(owner, blocks):
        request.cancelled = True
        return True

    source = ListedSource({1}, {2}, outcome=cancel)
    fetching = Fetching(source)
    request = fetching.request(1, 2)

    fetching.start(request)
    fetching.ended.next()

    assert source.reads == [(0, [1])]


def test_a_fetch_for_an_earlier_carving_ends_and_stores_nothing():
    fetching = Fetching(ListedSource({1}))
    request = fetching.request(1)
    fetching.pool.carve()

    fetching.start(request)

    assert (fetching.ended.next(), fetching.pool.resident) == (0, set())


@pytest.mark.parametrize(("answers", "found"), [(True, [True, True, False]), (False, [True, False, False])])
def test_locating_adds_what_the_source_lists_to_what_is_here(answers, found):
    source, inbox = ListedSource({2}), Inbox()
    if not answers:
        source.locate = lambda wanted: None

    Fetching(source).fetcher.locate(keys(1, 2, 3), np.array([True, False, False]), then=inbox)

    assert inbox.next().tolist() == found


def test_work_past_the_limit_is_declined_until_some_has_ended(monkeypatch):
    monkeypatch.setattr(fetcher_module, "MAX_WAITING", 20)
    fetcher, go_on = Fetching(ListedSource()).fetcher, threading.Event()

    def locate():
        return fetcher.locate(keys(1), np.zeros(1, bool), then=lambda found: go_on.wait())

    try:
        taken = [locate() for _ in range(21)]
    finally:
        go_on.set()

    assert taken == [True] * 20 + [False]
    eventually(locate)
