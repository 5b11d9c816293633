"""The announcer against the product's own pool, in seeded runs. The router here fails on any event out of order."""

import hashlib
import itertools
import random
from collections import ChainMap

import numpy as np
import pytest

from kvpool.engine.events import disk_watch
from kvpool.engine.events.announcer import Announcer, Room
from kvpool.engine.events.blocks import Adapter, Medium, Removed, Run, Stored
from kvpool.engine.events.intake import Intake
from kvpool.engine.events.stream import Stream
from kvpool.engine.scheduler.loras import Lora, LoraBlocks
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.view import CacheGroup, block_key
from kvpool.protocol.bypass import Bypass
from kvpool.protocol.keys import KeyMaker, leading
from kvpool.protocol.layout import SlotTable
from kvpool.session.forgotten import Forgotten
from kvpool.session.session import OnDisk, Pending
from kvpool.session.watch import PoolContents, PoolWatch
from kvpool_common.policy import POLICIES
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.disk_index import DiskIndex
from kvpool_sidecar.cache.disk_journal import DiskJournal

GROUP = CacheGroup(number=3, block_tokens=2)
HANDLE = PoolHandle(None, KeyMaker("test", 1), 1)


def hashes_of(text):
    """A text has a number for each block."""
    return [hashlib.sha256(repr(text[: end + 1]).encode()).digest() for end in range(len(text))]


def run_of(text, first=0, adapter=None):
    hashes = [None, *hashes_of(text)]
    tokens = [token for block in text[first:] for token in (block, block + 1)]
    return Run(hashes[first], hashes[first + 1 :], tokens, [f"extra {block}" for block in text[first:]], adapter)


def stored(text, first=0, adapter=None, medium=Medium.MEMORY):
    return Stored(run_of(text, first, adapter), medium)


class Disk:
    """The product's index and journal, behind a session's call."""

    def __init__(self, rows):
        self.index, self.loses_answer = DiskIndex(rows), False
        self.index.add_rows(0, np.zeros((rows, 2), np.uint64), np.zeros(rows, np.int64))
        self._journal, self._clock = DiskJournal(), itertools.count(1)

    def has(self, keys):
        return self.index.find(keys) >= 0

    def write(self, keys):
        rows = self.index.begin_writes(keys := keys[~self.has(keys)])
        self.index.end_writes(rows, np.ones(len(rows), bool), np.full(len(rows), next(self._clock)))
        self.index.note_claimed(keys)

    def follow_disk(self, asked):
        self._journal.follow(self.index.take_changes())
        changed, has_gap = self._journal.take(3)
        keys = np.concatenate([asked, changed])
        answer = None if self.loses_answer else OnDisk(keys, self.has(keys), has_gap, self._journal.backlog > 0)
        return Pending(None, None, lambda reply: answer)


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    monkeypatch.setattr(disk_watch, "_SECONDS_A_ROUND", 60)


class Pod:
    def __init__(self, slots, spare=1000, *, disk=0, most_on_disk=None):
        self.table = SlotTable.in_memory(slots)
        self.pool = BlockPool(self.table, policy=POLICIES["two-class"])
        self.disk, room = Disk(disk) if disk else None, Room(slots, most_on_disk or disk, spare)
        self.announcer = Announcer(GROUP, HANDLE._replace(session=self.disk), room, hash_bytes=32)
        self.router = {medium: {} for medium in Medium}  # the text up to each announced block, by its hash

    def keys(self, text, adapter=None):
        maker = HANDLE.for_lora(adapter and adapter.blocks).maker
        return maker.derive_each([block_key(each, GROUP.number) for each in hashes_of(text)])

    def save(self, text, first=0, *, adapter=None, fetched=False):
        self.pool.commit(self.pool.reserve(self.keys(text, adapter)[first:], fetched=fetched))

    def holds(self, text, medium):
        keys = self.keys(text)
        return self.disk.has(keys) if medium == Medium.DISK else self.pool.slots.find(keys) >= 0

    def announced(self, text, medium):
        return [each in self.router[medium] for each in hashes_of(text)]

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
        self.router = {medium: {} for medium in Medium}
        self.announcer.note_cleared()

    def _hear(self, event):
        known = self.router[event.medium]
        if isinstance(event, Removed):
            for each in event.hashes:
                del known[each]
            return
        run = event.run
        text = ChainMap(*self.router.values())[run.parent] if run.parent else ()
        for each, block, extra in zip(run.hashes, run.tokens[::2], run.extras, strict=True):
            text = (*text, block)
            assert (each in known, each, extra) == (False, hashes_of(text)[-1], f"extra {block}")
            known[each] = text


def test_a_prefix_is_one_event_however_it_was_described():
    pod = Pod(8)
    pod.save((1, 2, 3))

    assert pod.compare(run_of((1, 2)), run_of((1,)), run_of((1, 2, 3), 2)) == [stored((1, 2, 3))]
    assert pod.compare(run_of((1, 2, 3))) == []


def test_a_tail_waits_for_its_head():
    pod = Pod(8)
    pod.save((1, 2, 3, 4), 2)
    assert pod.compare(run_of((1, 2, 3, 4))) == []

    pod.save((1, 2))

    assert pod.compare() == [stored((1, 2)), stored((1, 2, 3, 4), 2)]


def test_a_tail_on_the_disk_follows_a_head_in_memory():
    pod = Pod(8, disk=8)
    pod.disk.write(pod.keys((1, 2, 3, 4))[2:])
    assert pod.compare(run_of((1, 2, 3, 4))) + pod.compare() == []

    pod.save((1, 2))

    assert pod.compare() == [stored((1, 2)), stored((1, 2, 3, 4), 2, medium=Medium.DISK)]


def test_of_a_disk_beyond_the_limit_the_blocks_that_were_used_last_are_announced():
    pod = Pod(2, spare=8, disk=256, most_on_disk=6)

    for number in range(100):
        for text in ((999, 0), (number, 0)):
            pod.disk.write(pod.keys(text))
            pod.compare(run_of(text))
    pod.compare()

    assert {text[0] for text in pod.router[Medium.DISK].values()} == {999, 98, 99}
    assert len(pod.router[Medium.DISK]) == 6


def test_a_changed_adapters_blocks_are_removed_for_good_although_the_disk_keeps_them():
    pod, adapter = Pod(8, disk=8), Adapter(Lora(1, "name", "path"), LoraBlocks("old"))
    pod.disk.write(pod.keys((1,), adapter))
    assert pod.compare(run_of((1,), adapter=adapter)) + pod.compare() == [stored((1,), 0, adapter, Medium.DISK)]

    adapter.blocks.spoiled = Bypass.LORA_CHANGED

    assert pod.compare() == [Removed(hashes_of((1,)), Medium.DISK)]
    assert pod.compare(away=True) + pod.compare() == []


def test_an_adapters_old_blocks_are_removed_before_its_new_ones_are_stored_under_the_same_hashes():
    pod = Pod(8)
    old, new, old_again = (Adapter(Lora(1, "name", "path"), LoraBlocks(each)) for each in ("old", "new", "old"))
    pod.save((1, 2), adapter=old)
    pod.save((1,), adapter=new)
    assert pod.compare(run_of((1, 2), adapter=old)) == [stored((1, 2), adapter=old)]

    old.blocks.spoiled = Bypass.LORA_CHANGED
    events = pod.compare(run_of((1, 2), adapter=old), run_of((1, 2), adapter=new))
    assert events == [Removed(hashes_of((1, 2)), Medium.MEMORY), stored((1,), adapter=new)]

    pod.compare(away=True)
    assert pod.compare() == [stored((1,), adapter=new)]

    new.blocks.spoiled = Bypass.LORA_CHANGED
    assert pod.compare(run_of((1, 2), adapter=old_again))[1:] == [stored((1, 2), adapter=old_again)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("disk", [0, 60])
@pytest.mark.parametrize("spare", [16, 10_000], ids=["forgetting", "remembering"])
def test_routers_know_what_the_pool_holds_of_the_blocks_that_were_used(seed, spare, disk):
    chance, pod, used = random.Random(seed), Pod(24, spare, disk=disk), [()]
    for _ in range(250):
        earlier = chance.choice(used[-30:])
        text = (*earlier[: chance.randint(0, 6)], *chance.choices(range(50), k=chance.randint(1, 3)))
        used.append(text)
        pod.save(chance.choice(used[-30:]) or text, fetched=True)  # by another rank, or a leaving pod
        pod.save(text, chance.choice([0, 0, len(text) - 1]), fetched=chance.random() < 0.3)
        if disk:
            pod.disk.write(pod.keys(chance.choice(used[1:][-10:]))[chance.randint(0, 2) :])
            pod.disk.index.withdraw(pod.keys(chance.choice(used[1:][-10:]))[chance.randint(0, 12) :])
        match chance.randrange(12):
            case 0:
                pod.compare(away=True)
            case 1:
                pod.compare(most=1)
                pod.clear()
            case 2:
                pod.clear()
            case 3 if disk:
                pod.disk.loses_answer = True
                pod.compare()
                pod.disk.loses_answer = False

        pod.compare(run_of(text))
        if disk:
            pod.compare()  # which asks about the new blocks

        media = list(Medium) if disk else [Medium.MEMORY]
        assert all(pod.holds(each, medium)[-1] for medium in Medium for each in pod.router[medium].values())
        for each in used[1:][-30:] if spare > 1000 else [text]:
            held = np.array([pod.holds(each, medium) for medium in media])
            announced, count = np.array([pod.announced(each, medium) for medium in media]), leading(held.any(axis=0))
            assert np.array_equal(announced[:, :count], held[:, :count])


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

    assert pod.compare() == [stored((1,))]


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
