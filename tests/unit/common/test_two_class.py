"""The design's six rules of two-class reclaim, and what all policies have in common."""

import numpy as np
import pytest

from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.changes import DemotionCause
from kvpool_sidecar.cache.slots import RECLAIMABLE, RETAINED
from tests.unit.nodes import Node, keys


def nodes(count, policy=POLICIES["two-class"]):
    directory = Directory(policy)
    return [Node(8, directory=directory) for _ in range(count)]


def test_rule_1_a_saved_block_is_retained_and_a_fetched_one_reclaimable():
    node = Node(4)

    node.save(1)
    node.fetch(2)

    assert (node.retained, node.reclaimable) == ({1}, {2})


def test_rule_2_demotion_makes_resident_blocks_reclaimable_once():
    node = Node(4)
    node.save(1, 2, 3)

    node.pool.finished_sending(keys(2, 3, 9))
    node.pool.finished_sending(keys(2))

    assert (node.retained, node.reclaimable) == ({1}, {2, 3})
    assert node.pool.counts.demoted == {DemotionCause.FINISHED_SENDING: 2}


def test_rule_3_counts_are_those_after_the_insert_in_the_order_asked():
    first, second, third = nodes(3)
    first.save(1, 2), second.save(2), first.report(), second.report()
    third.save(3, 2, 1)

    counts = third.directory.apply(third.member, third.reports.take())

    assert counts.tolist() == [1, 3, 2]


@pytest.mark.parametrize(("threshold", "demoted"), [(2, [0, 1, 1, 1]), (3, [0, 0, 1, 1]), (4, [0, 0, 0, 1])])
def test_rule_3_a_new_block_with_enough_owners_is_demoted_on_its_saver_alone(threshold, demoted):
    fleet = nodes(4)

    for node in fleet:
        node.pool.set_policy(POLICIES["two-class"], threshold)
        node.save(1)
        node.report()

    assert [len(node.reclaimable) for node in fleet] == demoted


def test_rule_3_spares_a_block_that_is_saved_a_second_time():
    fleet = nodes(3)
    for node in fleet:
        node.save(1), node.report()

    fleet[0].save(1), fleet[0].report()

    assert fleet[0].retained == {1}


@pytest.mark.parametrize("counts", [[], [5], [5, 5, 5]])
def test_rule_3_missing_or_misaligned_counts_are_never_applied(counts):
    [node] = nodes(1)
    node.save(1, 2)

    with pytest.raises(ValueError, match="2 saved blocks"):
        node.reports.apply_owner_counts(node.reports.take(), np.array(counts, np.uint16))

    assert node.retained == {1, 2}


def test_rule_3_a_late_count_does_not_touch_a_newer_copy():
    [node] = nodes(1)
    node.save(1)
    report = node.reports.take()
    node.pool.reset()
    node.save(1)

    node.reports.apply_owner_counts(report, np.array([3], np.uint16))

    assert node.retained == {1}


def test_rule_4_spares_go_first_and_each_class_oldest_first():
    node, gone = Node(4), []
    node.save(1), node.save(2), node.fetch(3), node.fetch(4)

    for block in range(10, 14):
        before = node.resident
        node.save(block)
        gone += before - node.resident

    assert gone == [3, 4, 1, 2]
    assert node.pool.counts.evicted == {RECLAIMABLE: 2, RETAINED: 2}


@pytest.mark.parametrize("touch", [Node.save, Node.hit, lambda node, b: node.pool.unpin(node.pool.pin(keys(b)))])
@pytest.mark.parametrize("admit", [Node.save, Node.fetch])
def test_rule_5_a_second_save_a_hit_and_serving_a_peer_refresh_and_keep_the_class(admit, touch):
    node = Node(2)
    admit(node, 1), admit(node, 2)

    touch(node, 1)
    admit(node, 3)

    assert (node.retained, node.reclaimable) == (({1, 3}, set()) if admit is Node.save else (set(), {1, 3}))


def test_rule_6_a_spare_is_served_and_reported_like_any_block():
    first, second = nodes(2)
    first.save(1, 2)
    first.pool.finished_sending(keys(1, 2))

    first.report()

    assert first.hit(1, 2) == 2
    assert second.directory.owners(keys(1, 2)).tolist() == [[1], [1]]


def test_lru_has_one_class():
    fleet = nodes(3, POLICIES["lru"])

    for node in fleet:
        node.save(1), node.fetch(2), node.pool.finished_sending(keys(1)), node.report()

    assert [node.retained for node in fleet] == [{1, 2}] * 3


def test_a_change_to_lru_loses_no_block_and_keeps_their_order():
    node = Node(3)
    node.save(1), node.fetch(2), node.save(3)

    node.pool.set_policy(POLICIES["lru"], 3)
    assert node.retained == {1, 2, 3}

    node.save(4)
    assert node.retained == {2, 3, 4}


def test_a_chain_loses_its_tail_first():
    node = Node(4)
    node.save(1, 2, 3, 4)

    node.save(5, 6)

    assert node.resident == {1, 2, 5, 6}


def test_a_chain_never_evicts_its_own_blocks_and_is_cut_to_the_capacity():
    node = Node(3)
    node.fetch(2), node.save(8, 9)

    assert node.save(1, 2, 3, 4, 5) == 3
    assert (node.retained, node.reclaimable) == ({1, 3}, {2})
    assert node.pool.counts.dropped_saves == 2


def test_a_chain_that_is_cut_short_leaves_no_pin_on_its_resident_tail():
    node = Node(2)
    node.save(1), node.save(9)
    node.pool.pin(keys(9))

    assert node.save(5, 1) == 0
    assert node.pool.slots.leased_count == 1


def test_a_save_that_finds_no_slot_is_dropped_and_counted():
    node = Node(3)
    node.save(1, 2)
    node.pool.pin(keys(1, 2))

    assert node.save(3, 4) == 1
    assert node.pool.counts.dropped_saves == 1
