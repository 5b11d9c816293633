from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvpool.engine.side_rule import saves_prompt
from kvpool_common.api.roles import Role
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.changes import DemotionCause
from kvpool_sidecar.cache.offers import Offer
from tests.unit.nodes import Node, keys


def nodes(count, slots=8):
    directory = Directory(POLICIES["keeper"])
    return [Node(slots, directory=directory) for _ in range(count)]


def settle(fleet):
    for node in fleet:
        node.report()
    while fleet[0].directory.sweep():
        pass
    for node in fleet:
        node.hear()


def test_the_latest_saver_keeps_a_block_even_if_it_only_had_a_spare():
    first, second = fleet = nodes(2)
    first.save(1), settle(fleet), second.fetch(1), settle(fleet)
    assert (first.retained, second.reclaimable) == ({1}, {1})

    second.save(1), settle(fleet)

    assert (first.reclaimable, second.retained) == ({1}, {1})
    assert (first.pool.counts.demoted[DemotionCause.NEW_KEEPER], second.pool.counts.promoted) == (1, 1)


def test_finished_sending_changes_nothing():
    [node] = nodes(1)
    node.save(1)

    node.pool.finished_sending(keys(1))

    assert node.retained == {1}


@pytest.mark.parametrize("lose", [lambda node: node.pool.reset(), lambda node: node.directory.leave(node.member)])
def test_the_lowest_remaining_owner_inherits_a_block(lose):
    first, second, keeper = fleet = nodes(3)
    keeper.save(1), settle(fleet), second.fetch(1), first.fetch(1), settle(fleet)

    lose(keeper)
    keeper.report(), settle([first, second])

    assert (first.retained, second.reclaimable) == ({1}, {1})


def test_a_save_does_not_bring_back_a_block_that_was_withdrawn_while_it_ran():
    [node] = nodes(1)
    node.save(1)
    write = node.pool.reserve(keys(1, 2))
    node.pool.withdraw(write.chain[:1])

    assert node.pool.commit(write) == 0
    assert node.resident == {2}


@pytest.mark.parametrize(
    "lose", [lambda node: (node.pool.reset(), node.report()), lambda node: node.directory.leave(node.member)]
)
def test_a_fetched_copy_of_a_block_that_has_lost_its_keeper_is_retained(lose):
    keeper, other = nodes(2)
    keeper.save(1), keeper.report(), other.report(), other.fetch(1)

    lose(keeper)
    other.report(), other.hear()

    assert other.retained == {1}


def test_a_hidden_owner_inherits_too():
    keeper, heir = fleet = nodes(2)
    keeper.save(1), settle(fleet), heir.fetch(1), settle(fleet)
    heir.directory.hide(heir.member)

    keeper.pool.reset(), settle(fleet)

    assert heir.retained == {1}


def test_a_demotion_is_ignored_for_a_block_that_was_saved_again_since():
    first, second = nodes(2)
    first.save(1), first.report(), second.save(1), second.report()

    first.save(1)
    first.hear()

    assert first.retained == {1}


@pytest.mark.parametrize(("prefill", "decode", "share"), [(2, 2, 0.5), (2, 6, 0.75), (2, 0, 0), (0, 0, 0)])
def test_the_decode_share_follows_capacity(prefill, decode, share):
    assert POLICIES["keeper"].decode_share([(Role.PREFILL, 10)] * prefill + [(Role.DECODE, 10)] * decode) == share


def test_exactly_one_side_saves_a_prompt_and_both_do_without_a_share():
    def sides(draw, share):
        return [saves_prompt(decode_side=side, draw=draw, decode_share=share) for side in (False, True)]

    assert sides(2**63, 0.75) == [False, True]
    assert sides(2**63, 0.25) == [True, False]
    assert sides(2**63, None) == sides(2**63, 0.0) == [True, True]


def test_a_fetched_block_that_a_new_stream_lists_before_its_insertion_gets_a_keeper(monkeypatch):
    monkeypatch.setattr("kvpool_sidecar.cache.reports.REPORT_KEYS", 2)
    node = Node(4, directory=Directory(POLICIES["keeper"]))
    node.save(3, 4, 5)
    node.directory.apply(node.member, node.reports.take())
    node.fetch(0, 1)

    node.report()
    node.hear()

    assert node.retained == {0, 1, 3, 4}


def take_over(node, *blocks):
    absent = [block for block in blocks if block not in node.resident]
    node.pool.commit(node.pool.reserve_offered(_retained(absent)))


def adopt(node, *blocks):
    node.pool.adopt(_retained(blocks))


def join_again(node, *_):
    node.directory.leave(node.member)
    node.join()


def _retained(blocks):
    count = len(blocks)
    return Offer(keys(*blocks), np.full(count, 10**9), np.ones(count, np.int64), np.ones(count, bool))


def report_once(node, *_):
    node.directory.apply(node.member, node.reports.take())


def hear(node, *_):
    node.hear()


_STEPS = st.sampled_from([Node.save, Node.fetch, take_over, adopt, join_again, report_once, hear])


@example([(0, Node.save, 0), (0, report_once, 0), (1, take_over, 0)])  # a new pod's first report has its first piece
@given(st.lists(st.tuples(st.integers(0, 2), _STEPS, st.integers(0, 3)), max_size=40))
def test_each_block_ends_with_one_keeper_however_reports_hints_and_hand_overs_interleave(steps):
    directory = Directory(POLICIES["keeper"])
    nodes = [Node(5, directory=directory) for _ in range(3)]

    with mock.patch("kvpool_sidecar.cache.reports.REPORT_KEYS", 3):
        for number, step, start in steps:
            step(nodes[number], 2 * start, 2 * start + 1)
        while directory.sweep():
            pass
        for step in (Node.report, Node.hear):
            for node in nodes:
                step(node)

    resident = set().union(*(node.resident for node in nodes))
    assert sorted(block for node in nodes for block in node.retained) == sorted(resident)
