"""The announcer against the product's own pool, in seeded runs. The router here fails on any event out of order."""

import hashlib
import random

import numpy as np
import pytest

from kvpool.engine.events.announcer import Announcer
from kvpool.engine.events.blocks import Adapter, Removed, Run
from kvpool.engine.events.intake import Intake
from kvpool.engine.events.stream import Stream
from kvpool.engine.scheduler.loras import Lora, LoraBlocks
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.view import CacheGroup, block_key
from kvpool.protocol.bypass import Bypass
from kvpool.protocol.keys import KeyMaker, leading
from kvpool.protocol.layout import SlotTable
from kvpool.session.forgotten import Forgotten
from kvpool.session.watch import PoolContents, PoolWatch
from kvpool_common.policy import POLICIES
from kvpool_sidecar.cache.block_pool import BlockPool

GROUP = CacheGroup(number=3, block_tokens=2)
HANDLE = PoolHandle(None, KeyMaker("test", 1), 1)


def hashes_of(text):
    """A text has a number for each block."""
    return [hashlib.sha256(repr(text[: end + 1]).encode()).digest() for end in range(len(text))]


def run_of(text, first=0, adapter=None):
    hashes = [None, *hashes_of(text)]
    tokens = [token for block in text[first:] for token in (block, block + 1)]
    return Run(hashes[first], hashes[first + 1 :], tokens, [f"extra {block}" for block in text[first:]], adapter)


class Pod:
    def __init__(self, slots, spare=1000):
        self.table = SlotTable.in_memory(slots)
        self.pool = BlockPool(self.table, policy=POLICIES["two-class"])
        self.announcer = Announcer(GROUP, HANDLE, slots=slots, spare=spare, hash_bytes=32)
        self.router = {}  # the text up to each announced block, by its hash

    def keys(self, text, adapter=None):
        maker = HANDLE.for_lora(adapter and adapter.blocks).maker
        return maker.derive_each([block_key(each, GROUP.number) for each in hashes_of(text)])

    def save(self, text, first=0, *, adapter=None, fetched=False):
        self.pool.commit(self.pool.reserve(self.keys(text, adapter)[first:], fetched=fetched))

    def holds(self, text):
        return self.pool.slots.find(self.keys(text)) >= 0

    def announced(self, text):
        return [each in self.router for each in hashes_of(text)]

    def compare(self, *runs, away=False, most=None):
        contents = None if away else PoolContents(self.table, self.pool.slots.index, None)
        events = []
        for event in self.announcer.compare(contents, list(runs)):
            events.append(event)
            self._hear(event)
            if len(events) == most:
                break
        return events

    def clear(self):
        self.router.clear()
        self.announcer.note_cleared()

    def _hear(self, event):
        if isinstance(event, Removed):
            for each in event.hashes:
                del self.router[each]
            return
        text = self.router[event.parent] if event.parent else ()
        for each, block, extra in zip(event.hashes, event.tokens[::2], event.extras, strict=True):
            text = (*text, block)
            assert (each in self.router, each, extra) == (False, hashes_of(text)[-1], f"extra {block}")
            self.router[each] = text


def test_a_prefix_is_one_event_however_it_was_described():
    pod = Pod(8)
    pod.save((1, 2, 3))

    assert pod.compare(run_of((1, 2)), run_of((1,)), run_of((1, 2, 3), 2)) == [run_of((1, 2, 3))]
    assert pod.compare(run_of((1, 2, 3))) == []


def test_a_tail_waits_for_its_head():
    pod = Pod(8)
    pod.save((1, 2, 3, 4), 2)
    assert pod.compare(run_of((1, 2, 3, 4))) == []

    pod.save((1, 2))

    assert pod.compare() == [run_of((1, 2)), run_of((1, 2, 3, 4), 2)]


def test_an_adapters_old_blocks_are_removed_before_its_new_ones_are_stored_under_the_same_hashes():
    pod = Pod(8)
    old, new, old_again = (Adapter(Lora(1, "name", "path"), LoraBlocks(each)) for each in ("old", "new", "old"))
    pod.save((1, 2), adapter=old)
    pod.save((1,), adapter=new)
    assert pod.compare(run_of((1, 2), adapter=old)) == [run_of((1, 2), adapter=old)]

    old.blocks.spoiled = Bypass.LORA_CHANGED
    events = pod.compare(run_of((1, 2), adapter=old), run_of((1, 2), adapter=new))
    assert events == [Removed(hashes_of((1, 2))), run_of((1,), adapter=new)]

    pod.compare(away=True)
    assert pod.compare() == [run_of((1,), adapter=new)]

    new.blocks.spoiled = Bypass.LORA_CHANGED
    assert pod.compare(run_of((1, 2), adapter=old_again))[1:] == [run_of((1, 2), adapter=old_again)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("spare", [16, 10_000], ids=["forgetting", "remembering"])
def test_routers_know_what_the_pool_holds_of_the_blocks_that_were_used(seed, spare):
    chance, pod, used = random.Random(seed), Pod(24, spare), [()]
    for _ in range(250):
        earlier = chance.choice(used[-30:])
        text = (*earlier[: chance.randint(0, 6)], *chance.choices(range(50), k=chance.randint(1, 3)))
        used.append(text)
        pod.save(chance.choice(used[-30:]) or text, fetched=True)  # by another rank, or a leaving pod
        pod.save(text, chance.choice([0, 0, len(text) - 1]), fetched=chance.random() < 0.3)
        match chance.randrange(12):
            case 0:
                pod.compare(away=True)
            case 1:
                pod.compare(most=1)
                pod.clear()
            case 2:
                pod.clear()

        pod.compare(run_of(text))

        assert all(pod.holds(each)[-1] for each in pod.router.values())
        for each in used[-30:] if spare > 1000 else [text]:
            assert all(pod.announced(each)[: leading(pod.holds(each))])


def test_runs_that_cannot_be_entered_yet_are_kept_in_order_and_within_a_limit():
    intake, runs = Intake(most_kept=3), [run_of((number,)) for number in range(6)]
    intake.put(runs[5])

    intake.put_back(runs[:5])

    assert intake.take() == runs[2:]


class Wire(list):
    def publish_clear(self):
        self.append("clear")

    def prepare(self, events):
        return lambda: self.append(events)


def test_a_stream_begins_with_a_clear_even_for_a_router_that_connects_late():
    stream = Stream(wire := Wire())

    stream.greet()
    stream.send_engines(wire.prepare("gpu"), clears=False)
    stream.greet()
    stream.send_pools("cpu")

    assert wire == ["clear", "clear", "gpu", "cpu"]


def test_events_that_were_worked_out_before_the_engines_clear_do_not_follow_it():
    stream = Stream(wire := Wire())
    stream.send_engines(wire.prepare("reset"), clears=True)

    assert not stream.send_pools("stale")
    assert [stream.take_cleared(), stream.take_cleared()] == [True, False]
    assert stream.send_pools("fresh")
    assert wire == ["clear", "reset", "fresh"]


def test_blocks_that_come_and_go_without_their_parent_are_not_listed_for_ever():
    pod = Pod(4, spare=8)

    for number in range(200):
        pod.save((number, 1), 1)
        pod.compare(run_of((number, 1)))

    assert pod.announcer._ledger._listed <= 4 + 8 + 1


def test_a_block_that_the_index_does_not_list_yet_is_announced_once_it_does(monkeypatch):
    pod = Pod(8)
    pod.compare(run_of((1,)))
    pod.save((1,))
    with monkeypatch.context() as patch:
        patch.setattr(type(pod.pool.slots.index), "find", lambda index, keys: np.full(len(keys), -1))
        list(pod.announcer._watch.update(PoolContents(pod.table, pod.pool.slots.index, None)))

    assert pod.compare() == [run_of((1,))]


def test_forgotten_blocks_are_looked_at_once_and_again_when_they_are_saved_anew():
    pod, watch = Pod(1), PoolWatch(1)
    pod.save((1,))
    contents = PoolContents(pod.table, pod.pool.slots.index, Forgotten(0, pod.table.generations.copy()))
    assert [len(list(watch.update(contents))) for _ in range(2)] == [1, 0]
    assert not watch.holds(contents, pod.keys((1,)))

    pod.pool.reset()
    pod.save((1,))

    assert len(list(watch.update(contents))) == 1
    assert watch.holds(contents, pod.keys((1,)))
