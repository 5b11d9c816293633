"""Random operations on the pool and on a plain model of it must leave the same blocks, in the same classes."""

import random
from collections import Counter

import numpy as np
import pytest

from kvpool_common.policy import Policy
from kvpool_metaserver.directory.directory import Directory
from kvpool_sidecar.cache.recency import RecencyQueue
from tests.unit.nodes import Node, keys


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
            self.spare.setdefault(block, fetched and self.policy is not Policy.LRU)
            if self.policy is Policy.KEEPER and not fetched:
                self.spare[block] = False
        self.unpin(chain)
        return len(chain)

    def abort(self, chain, absent):
        self.writing -= len(absent)
        self.unpin([block for block in chain if block not in absent])

    def demote(self, chain):
        for block in [b for b, spare in self.spare.items() if b in chain and not spare]:
            if self.policy is Policy.TWO_CLASS:
                self.spare[block] = not self.spare.pop(block)

    @property
    def free(self):
        return self.capacity - len(self.spare) - self.writing


@pytest.mark.parametrize("policy", list(Policy))
@pytest.mark.parametrize("seed", range(3))
def test_the_pool_behaves_like_the_model(seed, policy):
    rng, directory = random.Random(seed), Directory(policy)
    node, model = Node(48, directory=directory), Model(48, policy)
    pool, reads, writes = node.pool, [], []
    contents = {}  # slot -> the block whose bytes were written there

    for _ in range(1500):
        head = rng.randrange(12) * 100
        chain = list(range(head, head + rng.choice([1, 3, 8, 20, 60])))
        action = rng.choice(["reserve", "prepare", "end write"] * 2 + ["end write", "pin", "unpin", "demote"])
        if action == "reserve":
            write, planned = pool.reserve(keys(*chain), fetched=rng.random() < 0.3), model.reserve(chain)
            assert [chain[position] for position in write.new] == planned[1]
            contents.update(zip(write.slots.tolist(), planned[1], strict=True))
            writes.append((write, planned))
        elif action == "end write" and writes:
            write, planned = writes.pop(rng.randrange(len(writes)))
            if rng.random() < 0.2:
                pool.abort(write), model.abort(*planned)
            else:
                assert pool.commit(write) == model.commit(*planned, write.fetched)
        elif action == "prepare" and writes:
            pool.prepare(rng.choice(writes)[0])
        elif action == "pin" and len(reads) < 3:
            reads.append((pool.pin(keys(*chain)), model.pin(chain)))
        elif action == "unpin" and reads:
            slots, held = reads.pop(rng.randrange(len(reads)))
            assert [contents[slot] for slot in slots.tolist()] == held
            pool.release(slots), model.unpin(held)
        elif action == "demote":
            pool.demote(keys(*chain)), model.demote(chain)

        assert node.reclaimable == {block for block, spare in model.spare.items() if spare}
        assert node.resident == set(model.spare)
        assert pool.slots.free_count == model.free
        assert pool.slots.leased_count == len(+model.pins) + model.writing
        if rng.random() < 0.1:
            node.report()
            assert directory.redundancy().blocks == len(model.spare)
            assert directory.owners(keys(*model.spare)).all()


def test_the_queue_stays_in_order_and_near_its_live_count_under_churn():
    rng, stamps = np.random.default_rng(0), np.zeros(20_000, np.int64)
    queue, clock = RecencyQueue(stamps), 1

    for slots in [np.arange(20_000), *(rng.choice(20_000, 200, replace=False) for _ in range(1000))]:
        queue.append(slots, np.arange(clock, clock + len(slots)), live=20_000)
        clock += len(slots)
        assert queue.entries < 2 * 20_000

    popped = np.concatenate([queue.pop(777) for _ in range(30)])
    assert np.array_equal(popped, stamps.argsort())
