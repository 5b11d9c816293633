import math

import pytest

from kvpool_common.api.reports import Hint
from kvpool_common.policy import POLICIES
from kvpool_sidecar.cache import reports
from kvpool_sidecar.cache.block_pool import Origin
from kvpool_sidecar.cache.changes import DemotionCause, Moved, Removed, Stored
from kvpool_sidecar.cache.slots import RECLAIMABLE
from kvpool_sidecar.local_pool import ReportsLost, StalePool
from tests.unit.nodes import Node, keys, numbers
from tests.unit.sidecar.pools import SmallPool


@pytest.mark.parametrize(
    "call",
    [
        lambda pool, old: pool.has(old.pool_id, keys(1)),
        lambda pool, old: pool.read(old, 2, keys(1), expires=1),
        lambda pool, old: pool.unleased(old.pool_id),
        lambda pool, old: pool.read_present(old, 2, keys(1), expires=1),
        lambda pool, old: pool.release(old, 1),
        lambda pool, old: pool.release_all(old),
        lambda pool, old: pool.write(old, 2, keys(2)),
        lambda pool, old: pool.commit(old, 1),
        lambda pool, old: pool.commit_and_read(old, 1, keys(1), expires=1, origin=Origin.PEER),
        lambda pool, old: pool.abort(old, 1),
        lambda pool, old: pool.finished_sending(old, keys(1)),
        lambda pool, old: pool.keep_only_writes(old, []),
        lambda pool, old: pool.take_report(old.pool_id),
        lambda pool, old: pool.apply_hint(old.pool_id, Hint(False, keys(1), 1)),
    ],
)
def test_a_call_about_an_earlier_carving_is_refused_and_changes_nothing(call):
    pool = SmallPool()
    old = pool.engine
    pool.carve()
    pool.start_reports()
    pool.save(1)
    pool.read(pool.engine, 1, keys(1), expires=math.inf)
    pool.write(pool.engine, 1, keys(3))
    before = pool.usage()

    with pytest.raises(StalePool):
        call(pool, old)

    assert pool.usage() == before


def test_a_carving_stays_in_service_while_a_write_lease_is_open():
    pool = SmallPool()
    pool.write(pool.engine, 1, keys(1))
    assert not pool.take_out_of_service()

    pool.abort(pool.engine, 1)

    assert pool.take_out_of_service()
    assert pool.header is None


def test_the_counts_and_the_policy_outlive_a_carving():
    pool = SmallPool()
    pool.set_policy(POLICIES["lru"], 3)
    pool.save(1, 2)

    pool.carve()
    pool.save(3)
    pool.finished_sending(pool.engine, keys(3))

    usage = pool.usage()
    assert (usage.policy, usage.counts.saved, usage.retained) == ("lru", 3, 1)


def test_a_read_lease_expires_and_a_write_lease_does_not():
    pool = SmallPool()
    pool.save(1)
    pool.read(pool.engine, 1, keys(1), expires=10)
    pool.write(pool.engine, 2, keys(2))

    pool.expire_reads(9)
    assert pool.usage().leased == 2
    pool.expire_reads(10**9)

    assert not pool.release(pool.engine, 1)
    assert pool.commit(pool.engine, 2) == 1
    assert (pool.readers(), pool.writers()) == (set(), set())


def test_reports_list_what_was_there_and_then_what_changes():
    pool = SmallPool(slots=2)
    pool.save(1, 2)
    pool_id = pool.start_reports()
    assert numbers(pool.take_report(pool_id)[0].retained) == [1, 2]
    assert pool.take_report(pool_id) == (None, False)
    pool.changed.clear()

    pool.save(3)

    assert pool.changed.is_set()
    report, _ = pool.take_report(pool_id)
    assert (numbers(report.removed), numbers(report.saved)) == ([2], [3])


def test_a_write_that_was_open_during_a_reset_stores_nothing():
    pool = SmallPool()
    pool.write(pool.engine, 1, keys(1))

    pool.reset()

    assert (pool.commit(pool.engine, 1), pool.resident, pool.usage().leased) == (0, set(), 0)


def test_a_reporter_that_keeps_up_never_has_to_start_again(monkeypatch):
    monkeypatch.setattr(reports, "MAX_BACKLOG", 2)
    pool = SmallPool()
    pool_id = pool.start_reports()

    for block in range(20):
        pool.save(block)
        assert numbers(pool.take_report(pool_id)[0].saved) == [block]


def test_a_reporter_that_falls_too_far_behind_must_start_again(monkeypatch):
    monkeypatch.setattr(reports, "MAX_BACKLOG", 2)
    pool = SmallPool()
    pool_id = pool.start_reports()

    pool.save(1, 2, 3)

    with pytest.raises(ReportsLost):
        pool.take_report(pool_id)
    assert numbers(pool.take_report(pool.start_reports())[0].retained) == [1, 2, 3]


def test_the_cache_queues_what_happens_to_blocks_in_order():
    node = Node(1)
    node.save(1), node.pool.finished_sending(keys(1)), node.fetch(2), node.pool.reset()

    saved, moved, evicted, fetched, withdrawn = changes = node.pool.take_changes()

    assert list(map(type, changes)) == [Stored, Moved, Removed, Stored, Removed]
    assert (saved.fetched, fetched.fetched, moved.demoted_by) == (False, True, DemotionCause.FINISHED_SENDING)
    assert (numbers(evicted.keys), evicted.evicted_from) == ([1], RECLAIMABLE)
    assert (numbers(withdrawn.keys), withdrawn.evicted_from) == ([2], None)
    assert node.pool.take_changes() == []


@pytest.mark.parametrize(
    "until", [lambda pool: pool.note_peers_slow(pool.engine, False), lambda pool: pool.detach(pool.engine)]
)
def test_no_block_becomes_a_spare_while_peers_are_too_slow_for_an_engine(until):
    pool = SmallPool()
    pool.save(1)
    pool.note_peers_slow(pool.engine, True)

    pool.finished_sending(pool.engine, keys(1))
    assert pool.usage().reclaimable == 0

    until(pool)
    pool.finished_sending(pool.engine, keys(1))
    assert pool.usage().reclaimable == 1
