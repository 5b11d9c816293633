import random
from collections import Counter, deque

import pytest

from kvpool.engine.side_rule import saves_prompt
from kvpool_common.policy import Policy, Role
from kvpool_metaserver.directory.directory import Directory, decode_share
from kvpool_sidecar.cache.block_pool import Cause
from tests.unit.nodes import Node, keys


def nodes(count, slots=8):
    directory = Directory(Policy.KEEPER)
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
    assert (first.pool.counts.demoted[Cause.NEW_KEEPER], second.pool.counts.promoted) == (1, 1)


def test_finished_sending_changes_nothing():
    [node] = nodes(1)
    node.save(1)

    node.pool.demote(keys(1))

    assert node.retained == {1}


@pytest.mark.parametrize("lose", [lambda node: node.pool.reset(), lambda node: node.directory.leave(node.member)])
def test_the_lowest_remaining_owner_inherits_a_block(lose):
    first, second, keeper = fleet = nodes(3)
    keeper.save(1), settle(fleet), second.fetch(1), first.fetch(1), settle(fleet)

    lose(keeper)
    keeper.report(), settle([first, second])

    assert (first.retained, second.reclaimable) == ({1}, {1})


def test_a_demotion_is_ignored_for_a_block_that_was_saved_again_since():
    first, second = nodes(2)
    first.save(1), first.report(), second.save(1), second.report()

    first.save(1)
    first.hear()

    assert first.retained == {1}


class Distant:
    """A node whose reports and hints are each in order, but arbitrarily late against all else."""

    def __init__(self, node):
        self.node, self.reports, self.hints = node, deque(), deque()

    def send(self):
        if self.node.pool.changes.pending:
            self.reports.append(self.node.pool.changes.take())

    def arrive(self):
        if self.reports:
            self.node.directory.apply(self.node.member, self.reports.popleft())

    def answer(self):
        self.hints.extend(self.node.directory.take_hints(self.node.member))

    def hear(self):
        if self.hints:
            self.node.pool.apply_hint(self.hints.popleft())

    def rejoin(self):
        self.node.directory.leave(self.node.member)
        self.reports.clear(), self.hints.clear()
        self.node.join()


@pytest.mark.parametrize("seed", range(12))
def test_when_all_is_quiet_each_resident_block_has_one_retained_copy(seed):
    rng, fleet = random.Random(seed), nodes(4, slots=12)
    links = [Distant(node) for node in fleet]

    for _ in range(8):
        for _ in range(120):
            link, head = rng.choice(links), rng.randrange(5) * 10
            if rng.random() < 0.3:
                rng.choice([Node.save, Node.fetch, Node.hit])(link.node, *range(head, head + rng.randint(1, 7)))
            else:
                steps = [link.send, link.arrive, link.answer, link.hear, link.node.directory.sweep, link.rejoin]
                rng.choices(steps, [30, 30, 20, 20, 5, 1])[0]()
        for link in links:
            while link.reports:
                link.arrive()
            while link.hints:
                link.hear()
        settle(fleet)

        retained = Counter(block for node in fleet for block in node.retained)
        assert retained == Counter(set().union(*(node.resident for node in fleet)))


@pytest.mark.parametrize(("prefill", "decode", "share"), [(2, 2, 0.5), (2, 6, 0.75), (2, 0, 0), (0, 0, 0)])
def test_the_decode_share_follows_capacity(prefill, decode, share):
    assert decode_share([(Role.PREFILL, 10)] * prefill + [(Role.DECODE, 10)] * decode) == share


def test_exactly_one_side_saves_a_prompt_and_both_do_without_a_share():
    def sides(draw, share):
        return [saves_prompt(decode_side=side, draw=draw, decode_share=share) for side in (False, True)]

    assert sides(2**63, 0.75) == [False, True]
    assert sides(2**63, 0.25) == [True, False]
    assert sides(2**63, None) == sides(2**63, 0.0) == [True, True]
