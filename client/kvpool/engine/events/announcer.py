"""Compare the blocks that the engine has used with the pool, and turn the difference into events. No I/O, no clock.

Invariant: once the events of a `compare` are sent, the routers know exactly those described blocks that the engine can
load from the pool, less the ones that wait for a parent.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from kvpool.engine.events.blocks import Adapter, Event, Removed, Run
from kvpool.engine.events.catalog import Catalog, Descriptions
from kvpool.engine.events.intake import pack
from kvpool.engine.events.ledger import Ledger
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.view import CacheGroup
from kvpool.session.watch import PoolContents, PoolWatch

EVENT_TOKENS = 1 << 14  # at most, unless one block has more
_REMOVED_PER_EVENT = 1 << 12
_SPOILED = -1  # in place of an adapter's number


class Announcer:
    """For one cache group, and a pool of one size. It keeps `spare` more descriptions than the pool has slots."""

    def __init__(self, group: CacheGroup, pool: PoolHandle, *, slots: int, spare: int, hash_bytes: int) -> None:
        self.slots = slots
        self._group, self._pool = group, pool
        self._forgotten_at_once = max(1, spare // 4)
        self._piece = max(1, min(EVENT_TOKENS // group.block_tokens, self._forgotten_at_once))
        self._watch = PoolWatch(slots)
        self._catalog = Catalog(slots + spare, hash_bytes=hash_bytes, block_tokens=group.block_tokens)
        self._ledger = Ledger(self._catalog, longest_chain=self._piece)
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
        self._follow_pool(contents)
        gone = self._catalog.hashes[self._ledger.take_removals()]
        self._enter(runs, contents)
        pieces = (gone[start : start + _REMOVED_PER_EVENT] for start in range(0, len(gone), _REMOVED_PER_EVENT))
        return chain((Removed(piece.tolist()) for piece in pieces), self._stores())

    def _drop_spoiled(self) -> None:
        for adapter in [adapter for adapter in self._numbers if adapter and adapter.blocks.spoiled]:
            rows = np.flatnonzero(self._catalog.adapters == self._numbers.pop(adapter))
            self._catalog.adapters[rows] = _SPOILED
            self._ledger.note_gone(rows)

    def _follow_pool(self, contents: PoolContents | None) -> None:
        for keys in self._watch.update(contents):
            rows = self._catalog.find(keys)
            rows = rows[rows >= 0]
            held = self._watch.holds(contents, self._catalog.keys[rows]) & (self._catalog.adapters[rows] != _SPOILED)
            self._ledger.note_held(rows[held])
            self._ledger.note_gone(rows[~held])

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
            self._catalog.forget_oldest(self._forgotten_at_once, among=self._ledger.absent())
        rows = self._catalog.add(blocks, adapter)
        self._ledger.note_held(rows[self._watch.holds(contents, blocks.keys)])

    def _stores(self) -> Iterator[Run]:
        catalog = self._catalog
        for parent, rows in self._ledger.take_stores():
            yield Run(
                catalog.hashes[parent].tobytes() if parent >= 0 else None,
                catalog.hashes[rows].tolist(),
                catalog.tokens[rows].ravel().tolist(),
                catalog.extras[rows].tolist(),
                self._adapters[catalog.adapters[rows[0]]],
            )
