import threading
from concurrent.futures import Future

import numpy as np
import pytest

from harness.support import eventually
from kvpool.protocol import deadlines
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.fetch import chain, queues
from kvpool_sidecar.fetch import fetcher as fetcher_module
from kvpool_sidecar.fetch.chain import FetchRequest
from kvpool_sidecar.fetch.fetcher import Fetcher
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import BLOCK_BYTES, PATIENCE, Inbox, ListedSource, SmallPool


@pytest.fixture(autouse=True)
def no_piece_is_late(monkeypatch):
    monkeypatch.setattr(deadlines, "FETCH_PROGRESS", PATIENCE)


@pytest.fixture
def pieces_of_two(monkeypatch):
    monkeypatch.setattr(chain, "_MOST_PIECE_BLOCKS", 2)


class HeldBack(ListedSource):
    """Each read waits until the test ends it, by its first block."""

    def __init__(self, *listed):
        super().__init__(*listed, outcome=self._wait)
        self.waiting = {}

    def _wait(self, owner, blocks):
        self.waiting[blocks[0]] = outcome = Future()
        return outcome.result(PATIENCE)

    def wait_for(self, *blocks):
        eventually(lambda: set(self.waiting) == set(blocks))

    def end(self, *blocks, proven=True):
        for block in blocks:
            eventually(lambda block=block: block in self.waiting)
            self.waiting.pop(block).set_result(proven)


class Fetching:
    def __init__(self, source, slots=32):
        self.pool, self.counters, self.progress = SmallPool(slots), StatCounters(), []
        self.fetcher, self.ended = Fetcher(self.pool, source, self.counters), Inbox()

    def request(self, *blocks):
        return FetchRequest(self.pool.header.pool_id, keys(*blocks), lambda news: self.progress.append(news.new))

    def start(self, request):
        assert self.fetcher.fetch(request, then=lambda: self.ended(self.pool.usage().leased))

    def fetch(self, *blocks):
        """Return how many slots were leased when the fetch ended."""
        self.start(self.request(*blocks))
        return self.ended.next()


def test_only_missing_blocks_are_read_and_all_stay_leased_until_the_caller_has_them():
    source = ListedSource({1, 2}, {4, 5})
    fetching = Fetching(source)
    fetching.pool.save(3)

    assert fetching.fetch(1, 2, 3, 4, 5) == 5

    assert sorted(source.reads) == [(0, [1, 2]), (1, [4, 5])]
    assert fetching.counters[Stat.FETCHED_BYTES] == 4 * BLOCK_BYTES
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


@pytest.mark.usefixtures("pieces_of_two")
def test_a_cancelled_fetch_ends_at_once_reads_no_further_piece_and_leaves_no_lease():
    source = HeldBack(range(8))
    fetching = Fetching(source)
    fetching.start(request := fetching.request(*range(8)))
    source.wait_for(0, 2)

    request.cancelled = True
    fetching.fetcher.keep_up()
    fetching.ended.next()
    source.end(0, 2)

    eventually(lambda: not fetching.pool.usage().leased)
    assert fetching.pool.resident == {0, 1, 2, 3}


@pytest.mark.usefixtures("pieces_of_two")
def test_pieces_overlap_and_each_owner_gets_the_next_when_it_has_delivered():
    source = HeldBack(range(10), range(10))
    fetching = Fetching(source)

    fetching.start(fetching.request(*range(10)))
    source.wait_for(0, 2, 4, 6)
    owners = {blocks[0]: owner for owner, blocks in source.reads}
    source.end(4)
    source.end(8, 0, 2, 6)

    assert sorted(owners.values()) == [0, 0, 1, 1]
    assert source.reads[-1] == (owners[4], [8, 9])
    assert fetching.ended.next() == 10


@pytest.mark.usefixtures("pieces_of_two")
def test_progress_names_the_slots_of_leading_blocks_only():
    source = HeldBack(range(8))
    fetching = Fetching(source)
    fetching.start(fetching.request(*range(8)))

    source.end(2)
    source.wait_for(0, 4)
    assert not any(part.count for part in fetching.progress)
    source.end(0)

    (part,) = eventually(lambda: [part for part in fetching.progress if part.count])
    held = fetching.pool.hold(0, 1, 2, 3)
    assert (part.slots.tolist(), part.generations.tolist()) == (held.slots.tolist(), held.generations.tolist())
    source.end(4, 6)


@pytest.mark.usefixtures("pieces_of_two")
def test_a_fetch_does_not_wait_for_pieces_past_one_that_cannot_be_had():
    source = HeldBack(range(4))
    fetching = Fetching(source)
    fetching.start(fetching.request(*range(4)))
    source.wait_for(0, 2)

    source.end(0, proven=False)

    fetching.ended.next()
    source.end(2)
    eventually(lambda: not fetching.pool.usage().leased)


@pytest.mark.usefixtures("pieces_of_two")
@pytest.mark.parametrize(("length", "refreshed"), [(2, []), (5, [(0, [0, 1, 2, 3, 4])])])
def test_a_chain_that_was_read_in_pieces_is_refreshed_whole_at_its_owner(length, refreshed):
    source = ListedSource(range(length))
    fetching = Fetching(source)

    fetching.fetch(*range(length))

    fetching.fetcher.wait_until_idle(PATIENCE)
    assert source.refreshed == refreshed


@pytest.mark.parametrize("prefixes", [range(100), [0] * 100], ids=["of their own", "of one prefix"])
def test_loads_that_wait_for_a_stalled_owner_delay_no_other_and_all_end_once_it_has_failed(prefixes):
    thawed = threading.Event()

    def outcome(owner, blocks):
        if owner == 0:
            thawed.wait(PATIENCE)
            source.avoided.add(0)
        return owner == 1

    source = ListedSource(range(100), {100}, outcome=outcome)
    fetching, reads = Fetching(source, slots=200), min(len(set(prefixes)), queues.WINDOW_PIECES)
    for block in prefixes:
        fetching.start(fetching.request(block))
    eventually(lambda: source.queries == 100 and len(source.reads) == reads)

    fetching.fetch(100)
    assert fetching.ended.empty()
    assert fetching.pool.has(fetching.pool.header.pool_id, keys(100)).all()
    thawed.set()

    for _ in prefixes:
        fetching.ended.next()
    assert len(source.reads) == reads + 1


def test_an_owner_with_a_queue_is_passed_over_for_one_without():
    source = HeldBack(range(8), range(1, 8))
    fetching = Fetching(source)
    fetching.start(fetching.request(0))
    source.wait_for(0)

    for block in range(1, 8):
        fetching.start(fetching.request(block))
        source.end(block)
        fetching.ended.next()
        eventually(lambda: not fetching.fetcher._shared.queues.length(1))

    assert [owner for owner, _ in source.reads] == [0] + [1] * 7
    source.end(0)


def test_time_in_a_queue_does_not_count_and_the_engine_hears_that_its_fetch_goes_on(monkeypatch):
    monkeypatch.setattr(queues, "WINDOW_PIECES", 1)
    monkeypatch.setattr(deadlines, "FETCH_PROGRESS", 0.01)
    monkeypatch.setattr(deadlines, "FETCH_HEARTBEAT", 0.05)
    source, signs = HeldBack({0, 1}), Inbox()
    fetching = Fetching(source)
    fetching.start(fetching.request(0))
    source.wait_for(0)
    fetching.start(FetchRequest(fetching.pool.header.pool_id, keys(1), signs))

    eventually(lambda: fetching.fetcher.keep_up() or not signs.empty())
    source.end(0, 1)

    fetching.ended.next(), fetching.ended.next()
    assert (signs.next().new.count, fetching.pool.resident) == (0, {0, 1})


def test_no_further_owner_is_tried_once_failures_have_used_up_the_time(monkeypatch):
    monkeypatch.setattr(deadlines, "FETCH_PROGRESS", 0)
    source = ListedSource({1}, {1}, {1}, outcome=lambda owner, blocks: False)

    Fetching(source).fetch(1)

    assert len(source.reads) == 1


@pytest.mark.parametrize(
    ("wanted", "kept_seconds", "queries"),
    [((3, 1), PATIENCE, 1), ((1, 2), PATIENCE, 2), ((1, 4), PATIENCE, 2), ((3, 1), 0, 2)],
    ids=["all were found", "one had no owner", "one was not asked for", "too long ago"],
)
def test_a_fetch_asks_the_directory_only_if_no_lookup_has_just_found_its_blocks(
    wanted, kept_seconds, queries, monkeypatch
):
    monkeypatch.setattr(deadlines, "LOCATE", kept_seconds)
    source, found = ListedSource({1, 4}, {3}), Inbox()
    fetching = Fetching(source)
    fetching.fetcher.locate(keys(1, 2, 3), np.zeros(3, bool), then=found)
    found.next()
    source.listed[0].add(2)

    fetching.fetch(*wanted)

    assert (source.queries, fetching.pool.resident) == (queries, set(wanted))
    assert all(set(blocks) <= source.listed[owner] for owner, blocks in source.reads)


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

    assert inbox.next()[0].tolist() == found


def test_work_past_the_limit_is_declined_until_some_has_ended(monkeypatch):
    monkeypatch.setattr(fetcher_module, "MAX_WAITING", 20)
    fetcher, go_on = Fetching(ListedSource()).fetcher, threading.Event()

    def locate():
        return fetcher.locate(keys(1), np.zeros(1, bool), then=lambda *found: go_on.wait())

    try:
        taken = [locate() for _ in range(21)]
    finally:
        go_on.set()

    assert taken == [True] * 20 + [False]
    eventually(locate)


def test_a_probe_reads_one_piece_and_the_next_none(pieces_of_two):
    source = ListedSource(set(range(1, 9)))
    fetching = Fetching(source)

    for _ in range(2):
        probe = fetching.request(*range(1, 9))
        probe.is_probe = True
        fetching.start(probe)
        fetching.ended.next()

    assert source.reads == [(0, [1, 2])]


@pytest.mark.usefixtures("pieces_of_two")
def test_an_owner_that_lacks_a_later_piece_is_still_asked_for_an_earlier_one():
    source = HeldBack(range(6), range(6))
    fetching = Fetching(source)
    fetching.start(fetching.request(*range(4)))
    source.wait_for(0, 2)

    source.end(2, 2, proven=False)
    source.end(0, proven=False)
    source.end(0)

    fetching.ended.next()
    assert fetching.pool.resident == {0, 1}


@pytest.mark.usefixtures("pieces_of_two")
def test_a_fetch_from_an_owner_that_is_not_measured_tells_its_own_pace(monkeypatch):
    monkeypatch.setattr(chain, "_PACE_SECONDS", 1e-9)
    source, news = HeldBack(range(6)), Inbox()
    fetching = Fetching(source)
    fetching.start(FetchRequest(fetching.pool.header.pool_id, keys(*range(6)), news))

    source.end(0)
    assert news.next()[1:] == (2, 0)
    source.end(2)
    assert news.next().seconds_left > 0
    source.end(4)


def test_a_lookup_whose_owner_has_failed_is_not_used_again():
    source, found = ListedSource({1}, set(), outcome=lambda owner, blocks: owner == 1), Inbox()
    fetching = Fetching(source)
    fetching.fetcher.locate(keys(1), np.zeros(1, bool), then=found)
    found.next()
    source.listed[1].add(1)

    assert [fetching.fetch(1), fetching.fetch(1)] == [0, 1]
