"""Compare the blocks that the engine has used with the pool, and turn the difference into events.

Invariant: once the events of a `compare` are sent, the routers know exactly those described blocks that the engine can
load from memory, and the most recently used of those that the sidecar has said are on its disk, less the ones that wait
for a parent.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from kvpool.engine.events.blocks import Adapter, Event, Medium, Removed, Run, Stored
from kvpool.engine.events.catalog import Catalog, Descriptions
from kvpool.engine.events.disk_watch import DiskWatch
from kvpool.engine.events.intake import pack
from kvpool.engine.events.ledger import Ledger
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.view import CacheGroup
from kvpool.protocol.index import Rows
from kvpool.protocol.keys import Mask
from kvpool.session.watch import PoolContents, PoolWatch

EVENT_TOKENS = 1 << 14  # at most, unless one block has more
_REMOVED_PER_EVENT = 1 << 12
_SPOILED = -1  # in place of an adapter's number
_DISK_SHARE_AT_ONCE = 64  # finding the oldest takes a pass over the catalog, so that part of the limit goes with them


class Room(NamedTuple):
    """For so many descriptions."""

    slots: int  # as the pool has
    disk: int  # 0 if there is none
    spare: int


class Announcer:
    """For one cache group, and a pool of one size."""

    def __init__(self, group: CacheGroup, pool: PoolHandle, room: Room, *, hash_bytes: int) -> None:
        self.room = room
        self._group, self._pool = group, pool
        self._forgotten_at_once = max(1, room.spare // 4)
        self._piece = max(1, min(EVENT_TOKENS // group.block_tokens, self._forgotten_at_once))
        self._watch = PoolWatch(room.slots)
        self._catalog = Catalog(sum(room), hash_bytes=hash_bytes, block_tokens=group.block_tokens)
        self._disk = DiskWatch(pool.session, self._catalog) if room.disk else None
        self._media = list(Medium) if room.disk else [Medium.MEMORY]
        self._ledger = Ledger(self._catalog, self._media, longest_chain=self._piece)
        self._adapters: list[Adapter | None] = [None]
        self._numbers: dict[Adapter | None, int] = {None: 0}  # of those that were not found spoiled yet

    def note_cleared(self) -> None:
        self._ledger.note_cleared()

    def compare(self, contents: PoolContents | None, runs: list[Run]) -> Iterator[Event]:
        """`contents` is None if the engine cannot load from the pool. None of `runs` awaits its adapter.

        Take all the events, unless `note_cleared` follows.
        """
        # An adapter's old and new content have the same hashes, so the removals go first.
        self._drop_spoiled()
        if self._disk:
            self._follow_disk(self._disk, can_load=contents is not None)
        self._follow_memory(contents)
        gone = {medium: self._catalog.hashes[self._ledger.take_removals(medium)] for medium in self._media}
        self._enter(runs, contents)
        removals = (
            Removed(hashes[start : start + _REMOVED_PER_EVENT].tolist(), medium)
            for medium, hashes in gone.items()
            for start in range(0, len(hashes), _REMOVED_PER_EVENT)
        )
        return chain(removals, self._stores())

    def _drop_spoiled(self) -> None:
        for adapter in [adapter for adapter in self._numbers if adapter and adapter.blocks.spoiled]:
            rows = np.flatnonzero(self._catalog.adapters == self._numbers.pop(adapter))
            self._catalog.adapters[rows] = _SPOILED
            for medium in self._media:
                self._ledger.note_gone(medium, rows)

    def _follow_disk(self, disk: DiskWatch, *, can_load: bool) -> None:
        if not can_load:
            self._ledger.note_gone(Medium.DISK, np.flatnonzero(self._ledger.held(Medium.DISK)))
            disk.ask_about_all()
            return
        has_gained = False
        for keys, present, *_ in disk.update():
            rows = self._catalog.find(keys)
            self._note(Medium.DISK, rows[rows >= 0], present[rows >= 0])
            has_gained |= bool(present.any())
        if has_gained:
            self._keep_disk_within_room()

    def _keep_disk_within_room(self) -> None:
        """The oldest are announced as removed, and so their descriptions can be forgotten."""
        held = self._ledger.held(Medium.DISK)
        if (excess := int(np.count_nonzero(held)) - self.room.disk) > 0:
            oldest = self._catalog.oldest(excess + self.room.disk // _DISK_SHARE_AT_ONCE, among=held)
            self._ledger.note_gone(Medium.DISK, oldest)

    def _follow_memory(self, contents: PoolContents | None) -> None:
        for keys in self._watch.update(contents):
            rows = self._catalog.find(keys)
            rows = rows[rows >= 0]
            self._note(Medium.MEMORY, rows, self._watch.holds(contents, self._catalog.keys[rows]))

    def _note(self, medium: Medium, rows: Rows, present: Mask) -> None:
        held = present & (self._catalog.adapters[rows] != _SPOILED)
        self._ledger.note_held(medium, rows[held])
        self._ledger.note_gone(medium, rows[~held])

    def _enter(self, runs: list[Run], contents: PoolContents | None) -> None:
        by_adapter: dict[Adapter | None, list[Run]] = {}
        for run in runs:
            by_adapter.setdefault(run.adapter, []).append(run)
        for adapter, its_runs in by_adapter.items():
            if adapter and adapter.blocks.spoiled:
                continue
            if adapter not in self._numbers:
                self._numbers[adapter] = len(self._adapters)
                self._adapters.append(adapter)
            maker = self._pool.for_lora(adapter.blocks if adapter else None).maker
            for blocks in pack(its_runs, maker, group=self._group.number, piece=self._piece):
                self._add(blocks, self._numbers[adapter], contents)

    def _add(self, blocks: Descriptions, adapter: int, contents: PoolContents | None) -> None:
        if not self._catalog.has_room(len(blocks.keys)):
            self._catalog.forget(self._catalog.oldest(self._forgotten_at_once, among=self._ledger.absent()))
        rows = self._catalog.add(blocks, adapter)
        self._ledger.note_held(Medium.MEMORY, rows[self._watch.holds(contents, blocks.keys)])
        if self._disk:
            self._disk.ask_about(blocks.keys)

    def _stores(self) -> Iterator[Stored]:
        catalog = self._catalog
        for medium, parent, rows in self._ledger.take_stores():
            run = Run(
                catalog.hashes[parent].tobytes() if parent >= 0 else None,
                catalog.hashes[rows].tolist(),
                catalog.tokens[rows].ravel().tolist(),
                catalog.extras[rows].tolist(),
                self._adapters[catalog.adapters[rows[0]]],
            )
            yield Stored(run, medium)
