"""However late reports and hints arrive, the directory lists what was reported, and ends up agreeing with the pools."""

from collections import Counter, deque

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from tests.unit.nodes import Node, keys, numbers

BLOCKS = range(6)
NODES = st.integers(0, 2)
CHAINS = st.builds(lambda head, length: BLOCKS[head : head + length], st.sampled_from([0, 3]), st.integers(1, 3))


class DistantNode(Node):
    """Its reports and hints are each in order, but arbitrarily late against all else."""

    def join(self):
        super().join()
        self.sent, self.hints = deque(), deque()
        self.listed = set()  # the model: what the directory should say of this node


class DirectoryMachine(RuleBasedStateMachine):
    def __init__(self, policy):
        super().__init__()
        self.directory = Directory(POLICIES[policy])
        self.nodes = [DistantNode(4, directory=self.directory) for _ in range(3)]
        self.hidden = set()

    @initialize(chains=st.lists(CHAINS, min_size=3, max_size=3))
    def start_with_shared_blocks(self, chains):
        for number, chain in enumerate(chains):
            self.use(number, Node.save, chain, sent=True)

    @rule(number=NODES, action=st.sampled_from([Node.save, Node.fetch, Node.hit]), chain=CHAINS, sent=st.booleans())
    def use(self, number, action, chain, sent):
        action(self.nodes[number], *chain)
        if sent:
            self.send_report(number)

    @rule(number=NODES)
    def reset(self, number):
        self.nodes[number].pool.reset()

    @rule(number=NODES)
    def send_report(self, number):
        node = self.nodes[number]
        if node.reports.pending:
            node.sent.append(node.reports.take())

    @rule(number=NODES)
    def apply_report(self, number):
        node = self.nodes[number]
        if node.sent:
            report = node.sent.popleft()
            counts = self.directory.apply(node.member, report)
            node.listed -= set(numbers(report.removed))
            node.listed |= {*numbers(report.saved), *numbers(report.spare), *numbers(report.retained)}
            assert counts.tolist() == [len(self.owners(block)) for block in numbers(report.saved)]
            node.hints.extend(self.directory.take_hints(node.member))

    @rule(number=NODES)
    def apply_hint(self, number):
        node = self.nodes[number]
        node.hints.extend(self.directory.take_hints(node.member))
        if node.hints:
            node.reports.apply_hint(node.hints.popleft())

    @rule(number=NODES)
    def fall_silent_or_speak_again(self, number):
        node = self.nodes[number]
        self.hidden ^= {node}
        if node in self.hidden:
            self.directory.hide(node.member)
        else:
            self.directory.show(node.member)

    @rule(number=NODES, swept=st.booleans())
    def join_again(self, number, swept):
        node = self.nodes[number]
        self.directory.leave(node.member)
        self.hidden.discard(node)
        if swept:
            self.directory.sweep()
        node.join()

    @rule()
    def fall_quiet(self):
        for number, node in enumerate(self.nodes):
            while node.reports.pending or node.sent:
                self.send_report(number)
                self.apply_report(number)
        while self.directory.sweep():
            pass
        for node in self.nodes:
            while node.hints:
                node.reports.apply_hint(node.hints.popleft())
            node.hear()

        assert [node.listed for node in self.nodes] == [node.resident for node in self.nodes]
        copies = Counter(block for node in self.nodes for block in node.resident)
        assert self.directory.redundancy()[:2] == (len(copies), copies.total())
        if self.directory.policy.name == "keeper":
            assert Counter(block for node in self.nodes for block in node.retained) == Counter(set(copies))

    @invariant()
    def the_owners_are_the_visible_nodes_that_reported_the_block(self):
        expected = [sum(1 << node.member for node in self.owners(block)) for block in BLOCKS]
        assert self.directory.owners(keys(*BLOCKS))[:, 0].tolist() == expected

    def owners(self, block):
        return [node for node in self.nodes if block in node.listed and node not in self.hidden]


@pytest.mark.parametrize("policy", ["two-class", "keeper"])
def test_the_directory_behaves_like_the_model(policy, monkeypatch):
    monkeypatch.setattr("kvpool_sidecar.cache.reports.REPORT_KEYS", 2)  # so that changes span several reports
    run_state_machine_as_test(lambda: DirectoryMachine(policy))
