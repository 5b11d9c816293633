"""Any operations on the pool and on a plain model of it must leave the same blocks, in the same classes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvpool.protocol.layout import SlotTable
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.recency import RecencyQueue
from tests.unit.nodes import Node, keys

CAPACITY = 8
# Few and overlapping, so that writes race for the same blocks. The longest does not fit.
CHAINS = st.builds(
    lambda head, length: list(range(head, head + length)),
    st.sampled_from([0, 2, 20, 40]),
    st.sampled_from([1, 3, 5, 10]),
)


class Model:
    def __init__(self, capacity, policy):
        self.capacity, self.policy = capacity, policy
        self.spare = {}  # resident block -> whether it is reclaimable; least recently used first
        self.pins, self.writing = Counter(), 0

    def unpin(self, chain):
        for block in reversed(chain):
            self.pins[block] -= 1
            if not self.pins[block]:
                self.spare[block] = self.spare.pop(block)

    def pin(self, chain):
        held = chain[: next((i for i, block in enumerate(chain) if block not in self.spare), None)]
        self.pins.update(held)
        return held

    def reserve(self, chain):
        chain = chain[: self.capacity]
        resident = [block for block in chain if block in self.spare]
        self.pins.update(resident)
        victims = sorted((b for b in self.spare if not self.pins[b]), key=lambda block: not self.spare[block])
        while victims and self.free < len(chain) - len(resident):
            del self.spare[victims.pop(0)]
        absent = [block for block in chain if block not in resident]
        if len(absent) > self.free:
            cut = chain.index(absent[self.free])
            self.unpin([block for block in chain[cut:] if block in resident])
            chain, absent = chain[:cut], absent[: self.free]
        self.writing += len(absent)
        return chain, absent

    def commit(self, chain, absent, fetched):
        self.writing -= len(absent)
        self.pins.update(absent)
        for block in chain:
            self.spare.setdefault(block, fetched and self.policy != "lru")
            if self.policy == "keeper" and not fetched:
                self.spare[block] = False
        self.unpin(chain)
        return len(chain)

    def abort(self, chain, absent):
        self.writing -= len(absent)
        self.unpin([block for block in chain if block not in absent])

    def demote(self, chain):
        for block in [b for b, spare in self.spare.items() if b in chain and not spare]:
            if self.policy == "two-class":
                self.spare[block] = not self.spare.pop(block)

    @property
    def free(self):
        return self.capacity - len(self.spare) - self.writing


class PoolMachine(RuleBasedStateMachine):
    reads, writes = Bundle("reads"), Bundle("writes")

    def __init__(self, policy):
        super().__init__()
        self.node, self.model = Node(CAPACITY, directory=Directory(POLICIES[policy])), Model(CAPACITY, policy)
        self.pool = self.node.pool
        self.contents = {}  # slot -> the block whose bytes were written there

    @rule(target=writes, chain=CHAINS, fetched=st.booleans())
    def reserve(self, chain, fetched):
        write, (admitted, absent) = self.pool.reserve(keys(*chain), fetched=fetched), self.model.reserve(chain)
        assert [chain[position] for position in write.new] == absent
        self.contents.update(zip(write.slots.tolist(), absent, strict=True))
        return write, admitted, absent

    @rule(open_write=consumes(writes))
    def commit(self, open_write):
        write, admitted, absent = open_write
        assert self.pool.commit(write) == self.model.commit(admitted, absent, write.fetched)

    @rule(open_write=consumes(writes))
    def abort(self, open_write):
        write, admitted, absent = open_write
        self.pool.abort(write)
        self.model.abort(admitted, absent)

    @rule(chain=CHAINS, fetched=st.booleans())
    def store(self, chain, fetched):
        self.commit(self.reserve(chain, fetched))

    @rule(target=reads, chain=CHAINS)
    def pin(self, chain):
        return self.pool.pin(keys(*chain)), self.model.pin(chain)

    @rule(read=consumes(reads))
    def unpin(self, read):
        slots, held = read
        assert [self.contents[slot] for slot in slots.tolist()] == held
        self.pool.unpin(slots)
        self.model.unpin(held)

    @rule(chain=CHAINS)
    def finished_sending(self, chain):
        self.pool.finished_sending(keys(*chain))
        self.model.demote(chain)

    @precondition(lambda self: not self.model.writing and not +self.model.pins)
    @rule()
    def reset(self):
        self.pool.reset()
        self.model.spare.clear()

    @rule()
    def report(self):
        self.node.report()
        assert self.node.directory.redundancy().blocks == len(self.model.spare)
        assert self.node.directory.owners(keys(*self.model.spare)).all()

    @rule()
    def a_daemon_that_starts_now_finds_the_same_blocks(self):
        restarted = Node(CAPACITY, table=SlotTable(*map(np.copy, self.node.table)))
        assert restarted.pool.has(keys(*self.model.spare)).all()
        assert len(restarted.pool.slots.index) == len(self.model.spare)

    @invariant()
    def the_pool_matches_the_model(self):
        assert self.node.reclaimable == {block for block, spare in self.model.spare.items() if spare}
        assert self.node.resident == set(self.model.spare)
        assert self.pool.slots.free_count == self.model.free
        assert self.pool.slots.leased_count == len(+self.model.pins) + self.model.writing


@pytest.mark.parametrize("policy", ["lru", "two-class", "keeper"])
def test_the_pool_behaves_like_the_model(policy, monkeypatch):
    monkeypatch.setattr("kvpool_sidecar.cache.reports.REPORT_KEYS", 2)  # so that changes span several reports
    run_state_machine_as_test(lambda: PoolMachine(policy))


def test_the_queue_stays_in_order_and_near_its_live_count_under_churn():
    rng, stamps = np.random.default_rng(0), np.zeros(20_000, np.int64)
    queue, clock = RecencyQueue(stamps), 1

    for slots in [np.arange(20_000), *(rng.choice(20_000, 200, replace=False) for _ in range(1000))]:
        queue.append(slots, np.arange(clock, clock + len(slots)), live=20_000)
        clock += len(slots)
        assert queue.entries < 2 * 20_000

    popped = np.concatenate([queue.pop(777) for _ in range(30)])
    assert np.array_equal(popped, stamps.argsort())
