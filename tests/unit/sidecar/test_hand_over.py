"""The giver, its plan and the takers' pools, joined by plain calls."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpool.protocol.layout import SlotTable
from kvpool_common.api.hand_over import HandOver, Loss
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.inventory import Inventory
from kvpool_sidecar.cache.offers import Offer
from kvpool_sidecar.cache.recency import RecencyQueue
from kvpool_sidecar.cache.slots import RECLAIMABLE, RETAINED
from kvpool_sidecar.hand_over import wire
from kvpool_sidecar.hand_over.giver import Giver, Taken
from tests.unit.nodes import Node, keys, numbers

MIB = 1 << 20


class Fleet:
    """Pools on one clock. It is also the giver's `Others`, where each block takes a second to move."""

    def __init__(self, *sizes, policy="two-class"):
        self.directory = Directory(POLICIES[policy])
        self.nodes = [Node(size, directory=self.directory) for size in sizes]
        self.broken, self.arrived, self.seconds = set(), [], 0
        self._times = itertools.count(10**6, 10**6)

    def at(self, node):
        now = next(self._times)
        for each in self.nodes:
            each.pool.slots.advance(now)
        return node

    def leave(self, node, *, seconds=float("inf")):
        self.going, inventory = self.at(node), Inventory()
        node.pool.leaving = True
        self.directory.note_going(node.member)
        giver = Giver(
            lambda: inventory.list(node.pool.snapshot(), reset_at=0),
            self,
            block_bytes=MIB,
            seconds_left=lambda: seconds - self.seconds,
            clock=lambda: self.seconds,
        )
        giver.run()
        self.nodes.remove(node)
        self.directory.leave(node.member)
        self.directory.sweep()
        self.settle()
        return giver

    def settle(self):
        for node in self.nodes:
            node.report()
        for node in self.nodes:
            node.hear()

    def rooms(self):
        self.settle()
        return {node: node.pool.room() for node in self.nodes if node is not self.going}

    def last_copies(self, wanted):
        return ~self.directory.held_by_those_staying(wanted) & self.going.pool.has(wanted)

    def adopt(self, taker, blocks):
        return None if taker in self.broken else Taken(taker.pool.adopt(blocks), 0, taker.pool.room())

    def offer(self, taker, blocks):
        if taker in self.broken:
            return None
        self.going.pool.unpin(self.going.pool.pin(blocks.keys))  # as the taker's lease does
        write = taker.pool.reserve_offered(blocks.part(~taker.pool.has(blocks.keys)))
        moved = taker.pool.commit(write)
        self.arrived += numbers(write.keys)
        self.seconds += moved
        return Taken(taker.pool.has(blocks.keys), moved, taker.pool.room())


def eviction_order(node):
    slots = [node.pool.slots.oldest(block_class, 1 << 16) for block_class in (RECLAIMABLE, RETAINED)]
    return numbers(node.table.keys[np.concatenate(slots)])


def offer_of(*blocks, used_at):
    return Offer(keys(*blocks), np.array(used_at), np.ones(len(blocks), np.int64), np.ones(len(blocks), bool))


def test_with_too_little_time_the_newest_prefixes_arrive_whole_and_head_first():
    fleet = Fleet(32, 32)
    giver, taker = fleet.nodes
    for start in (0, 10, 20):
        fleet.at(giver).save(*range(start, start + 6))
    fleet.at(giver).hit(*range(6))

    result = fleet.leave(giver, seconds=9)

    assert fleet.arrived == [*range(6), 20, 21, 22]
    assert (result.handed_over, result.left, result.cause, result.seconds_needed) == (9, 9, Loss.NO_TIME, 9)
    assert eviction_order(taker) == fleet.arrived[::-1]


def test_an_offer_that_the_deadline_cuts_off_counts_as_a_lack_of_time_though_another_taker_is_full():
    fleet = Fleet(4, 4, 1)
    giver, _, full = fleet.nodes
    fleet.at(giver).save(0, 1)
    fleet.at(full).save(10)
    fleet.offer = lambda taker, blocks: setattr(fleet, "seconds", 10)

    assert fleet.leave(giver, seconds=10).cause == Loss.NO_TIME


def test_a_head_goes_before_a_tail_that_was_refreshed_alone():
    fleet = Fleet(16, 16)
    giver = fleet.nodes[0]
    fleet.at(giver).save(*range(9))
    fleet.at(giver).save(20, 21)
    fleet.at(giver).pool.unpin(giver.pool.pin(keys(7, 8)))  # a peer's second piece

    fleet.leave(giver)

    assert fleet.arrived == [*range(9), 20, 21]


def test_free_room_goes_first_then_spares_and_then_the_oldest_blocks_of_any_taker():
    fleet = Fleet(8, 2, 2, 2, 2)
    giver, younger, older, with_spare, with_room = fleet.nodes
    fleet.at(giver).save(0, 1)
    fleet.at(older).save(10, 11)
    fleet.at(younger).save(20, 21)
    fleet.at(giver).save(2, 3, 4, 5)
    fleet.at(with_spare).save(30)
    fleet.at(with_spare).fetch(20)
    fleet.at(with_room).save(40)

    result = fleet.leave(giver)

    assert [node.resident for node in fleet.nodes] == [{20, 21}, {4, 5}, {30, 3}, {40, 2}]
    assert (result.handed_over, result.left, result.cause) == (4, 2, Loss.NO_ROOM)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seconds", [2, 100])
def test_the_newest_blocks_do_not_make_room_because_the_taker_has_them_as_spares(policy, seconds):
    fleet = Fleet(16, 12, policy=policy)
    giver, taker = fleet.nodes
    hot = range(20, 28)
    fleet.at(taker).save(0, 1, 2, 3)
    fleet.at(giver).save(10, 11)
    fleet.at(giver).save(*hot)
    fleet.at(taker).fetch(*hot)

    result = fleet.leave(giver, seconds=seconds)

    assert (fleet.arrived, result.left) == ([10, 11], 0)
    assert eviction_order(taker) == [1, 0, 11, 10, *hot[::-1]]
    assert not taker.reclaimable


def test_one_spare_of_a_retained_block_adopts_its_class_and_its_age_even_while_it_is_read():
    fleet = Fleet(4, 4, 4)
    giver, first, second = fleet.nodes
    fleet.at(giver).save(0, 1)
    fleet.at(first).fetch(0, 1)
    fleet.at(second).fetch(0, 1)
    fleet.at(first).save(10)
    fleet.at(giver).hit(0, 1)
    fleet.at(first).save(11)
    reading = first.pool.pin(keys(0))

    fleet.leave(giver)
    first.pool.unpin(reading)

    assert (eviction_order(first), first.reclaimable, second.reclaimable) == ([10, 1, 11, 0], set(), {0, 1})
    assert first.pool.counts.taken_over == 0


def test_a_reclaimable_block_is_handed_over_after_all_if_its_other_copy_had_to_make_room():
    fleet = Fleet(4, 3)
    giver, taker = fleet.nodes
    fleet.at(taker).save(10, 11)
    fleet.at(giver).fetch(0)
    fleet.at(taker).fetch(0)
    fleet.at(giver).save(1)

    assert fleet.leave(giver).left == 0
    assert (taker.retained, taker.reclaimable) == ({1, 10}, {0})


def test_a_reclaimable_last_copy_keeps_its_class_and_is_not_evicted_for_an_older_block():
    fleet = Fleet(4, 2)
    giver, taker = fleet.nodes
    fleet.at(giver).save(0, 1)
    fleet.at(giver).fetch(2, 3)

    fleet.leave(giver)

    assert (taker.retained, taker.reclaimable) == (set(), {2, 3})


def test_owner_counts_do_not_demote_a_block_that_was_taken_over():
    fleet = Fleet(2, 2)
    giver, taker = fleet.nodes
    taker.pool.set_policy(POLICIES["two-class"], 1)
    fleet.at(giver).save(0)

    fleet.leave(giver)

    assert taker.retained == {0}


def test_a_failed_takers_piece_goes_to_another():
    fleet = Fleet(4, 8, 4)
    giver, broken, other = fleet.nodes
    fleet.broken.add(broken)
    fleet.at(giver).save(0, 1, 2)

    assert fleet.leave(giver).left == 0
    assert other.resident == {0, 1, 2}


@pytest.mark.parametrize("others", [[], [4]])
def test_with_no_taker_that_works_all_is_counted_as_lost(others):
    fleet = Fleet(4, *others)
    fleet.broken.update(fleet.nodes)
    fleet.at(fleet.nodes[0]).save(0, 1, 2)

    result = fleet.leave(fleet.nodes[0])

    assert (result.handed_over, result.left, result.cause) == (0, 3, Loss.NO_TAKER)


def test_a_leaving_pool_takes_nothing_in_not_even_a_piece_that_is_on_its_way():
    node = Node(4)
    node.save(0)
    write = node.pool.reserve_offered(offer_of(5, used_at=[1]))
    node.pool.leaving = True

    assert (node.save(0, 1), node.fetch(2), node.pool.commit(write)) == (1, 0, 0)
    assert (node.resident, node.pool.slots.free_count, node.pool.counts.dropped_saves) == ({0}, 3, 1)


def test_a_block_that_was_saved_while_it_was_on_its_way_is_kept_once():
    node = Node(4)
    write = node.pool.reserve_offered(offer_of(0, 1, used_at=[2, 1]))
    node.save(0)

    assert node.pool.commit(write) == 1
    assert (eviction_order(node), node.pool.slots.free_count, node.pool.slots.leased_count) == ([1, 0], 2, 0)


@pytest.mark.parametrize("retained_again", [True, False])
def test_a_block_that_returns_to_its_slot_with_its_old_stamp_is_queued_once(retained_again):
    node = Node(1)
    node.pool.slots.advance(100)
    offer = offer_of(0, used_at=[50])
    node.pool.commit(node.pool.reserve_offered(offer))
    node.pool.reset()

    node.pool.commit(node.pool.reserve_offered(offer._replace(retained=np.array([retained_again]))))

    assert eviction_order(node) == [0]


def test_ages_outlive_a_restart_unless_they_lie_in_the_future():
    node = Node(4)
    for block, now in enumerate([100, 200, 900]):
        node.pool.slots.advance(now)
        node.save(block)

    restarted = BlockPool(SlotTable(*map(np.copy, node.table)), now=500)

    assert Inventory().list(restarted.snapshot(), reset_at=0).used_at.tolist() == [500, 200, 100]
    assert not len(Inventory().list(restarted.snapshot(), reset_at=50).keys)  # nobody knows when they were written


def test_the_queue_stays_in_order_when_old_blocks_are_inserted():
    rng, stamps = np.random.default_rng(0), np.zeros(20_000, np.int64)
    queue, past = RecencyQueue(stamps), iter(rng.permutation(200_000) * 2 + 1)
    for clock in range(0, 400_000, 4000):
        queue.append(rng.choice(20_000, 500, replace=False), np.arange(clock + 2, clock + 1002, 2), live=20_000)
        slots = rng.choice(20_000, 100, replace=False)
        old = np.fromiter((stamp for stamp in past if stamp < clock + 1002), np.int64, 100 if clock > 200_000 else 0)
        if len(old):
            stamps[slots] = 0
            queue.insert(slots, old, mine=np.ones(100, bool))
            stamps[slots] = old

    expected = stamps.argsort()[np.count_nonzero(stamps == 0) :]
    assert np.array_equal(queue.oldest(20_000), expected)
    assert np.array_equal(queue.pop(20_000), expected)


@given(
    st.sampled_from(list(POLICIES)),
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([Node.save, Node.fetch]), st.integers(0, 9)), max_size=30),
    st.sampled_from([6, 40]),
)
def test_any_history_then_two_departures_leaks_nothing_and_loses_only_for_lack_of_room(policy, history, size):
    fleet = Fleet(6, 6, size, size, policy=policy)
    for number, action, prompt in history:
        action(fleet.at(fleet.nodes[number]), *range(3 * prompt, 3 * prompt + 3))
        fleet.settle()
    before = set().union(*(node.resident for node in fleet.nodes))

    results = [fleet.leave(node) for node in fleet.nodes[:2]]

    after = set().union(*(node.resident for node in fleet.nodes))
    if size == 40:
        assert after == before
        assert not any(result.left for result in results)
    for node in fleet.nodes:
        assert sorted(eviction_order(node)) == sorted(node.resident)
        assert (node.pool.slots.leased_count, node.pool.slots.free_count) == (0, size - len(node.resident))
    assert fleet.directory.redundancy().blocks == len(after)
    if policy == "keeper":
        assert sorted(block for node in fleet.nodes for block in node.retained) == sorted(after)


def test_times_are_converted_to_the_takers_clock_and_an_unknown_one_stays_before_any_reset():
    offer = Offer(keys(0, 1), np.array([900, 800]), np.array([700, 1]), np.array([True, False]))

    seen = wire.unpack_offer(wire.pack_offer(offer, ahead=-500))

    assert [column.tolist() for column in seen[1:]] == [[400, 300], [200, 1], [True, False]]


@pytest.mark.parametrize(
    "offer", [offer_of(0, 1, used_at=[1, 2]), offer_of(0, 1, used_at=[1]), offer_of(0, 0, used_at=[2, 1])]
)
def test_a_malformed_offer_is_refused(offer):
    with pytest.raises(ValueError, match=r"An offer gives|twice"):
        wire.unpack_offer(wire.pack_offer(offer, ahead=0))


def test_the_record_says_what_was_lost_and_what_would_have_saved_it():
    record = HandOver(
        block_bytes=2 * MIB, handed_over=1500, lost=1, cause="noTime", seconds=25, grace_seconds_needed=37
    )

    assert record.describe() == (
        "Handed over 1,500 blocks (3,000.0 MiB) in 25.0 s, and lost 1 block (2.0 MiB): time ran out. "
        "A grace period of 37 s would have saved it all, with 32 s of it for the hand-over."
    )
