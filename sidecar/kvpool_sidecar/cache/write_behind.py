"""Find the blocks that memory is about to drop, so that the disk can have them first. No I/O and no clock.

Eviction never waits for the disk. So the disk works on the slots that would be taken next: free ones, then spares, then
the oldest retained blocks, a quarter of the pool in all. That is more while single chains are longer, and half after a
block was missed. Each block is examined once in each place that it gets in the order of eviction.

The disk holds no lease. It reads a slot as it is, and asks afterwards whether the slot still has that block.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.key_table import reserve_zeros
from kvpool.protocol.keys import NO_KEYS, Indices, Keys, Mask
from kvpool.protocol.layout import SlotIds
from kvpool_sidecar.cache.backlog import Backlog
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.changes import Change, Recalled, Removed, Stored
from kvpool_sidecar.cache.recency import Stamps
from kvpool_sidecar.cache.slots import NO_SLOTS, RECLAIMABLE, RETAINED

_SCANS_PER_POOL = 32  # while as many blocks change as the pool has slots
_MOST_MISSED_KEYS = 1 << 16


class Due(NamedTuple):
    """Slots in the order of eviction, with their stamps at that moment."""

    slots: SlotIds
    stamps: Stamps

    def part(self, which: slice) -> "Due":
        return Due(self.slots[which], self.stamps[which])


class Blocks(NamedTuple):
    keys: Keys
    slots: SlotIds
    generations: NDArray[np.uint64]
    used_at: Stamps
    spare: Mask

    def part(self, which: Indices | Mask | slice) -> "Blocks":
        return Blocks(
            self.keys[which], self.slots[which], self.generations[which], self.used_at[which], self.spare[which]
        )

    def latest_first(self) -> "Blocks":
        """So a chain is written head first, as it is read, and loses its tail if not all can be written."""
        return self.part(np.argsort(-self.used_at))


class WriteBehind:
    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._slots = pool, pool.slots
        self._examined_at = reserve_zeros(pool.slots.capacity, np.int64)  # the block's stamp then; 0 if it never was
        self._last_examined = NO_SLOTS  # which may not be written yet
        self._withdrawn: list[Keys] = []
        self._scanned_at = -1  # of `Slots.stamped`
        self._missed = Backlog(NO_KEYS)  # retained blocks that were evicted unexamined
        self._missed_beyond = 0  # those for which that had no room
        self._lead = 0.0  # in slots, that the latest bursts have called for

    @property
    def changed(self) -> int:
        """Blocks, since the last scan. A hit counts too: it moves other blocks up."""
        return self._slots.stamped - self._scanned_at

    @property
    def needs_scan(self) -> bool:
        return self.changed * _SCANS_PER_POOL >= self._slots.capacity or bool(self._withdrawn)

    def follow(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if isinstance(change, Recalled):
                self._withdrawn.append(change.keys)
            elif isinstance(change, Stored):
                fading = 1 - change.written / (4 * self._slots.capacity)
                self._lead = max(change.chain if change.written else 0, self._lead * fading)
            elif isinstance(change, Removed):
                if change.evicted_from == RETAINED:
                    self._note_missed(change.keys[self._examined_at.take(change.slots) == 0])
                self._examined_at[change.slots] = 0

    def would_outrun(self, keys: Keys) -> bool:
        """Say whether room for these could cost a block that is not written yet. If so, the next scan covers them."""
        slots = self._slots
        lacking = int(np.count_nonzero(slots.find(keys) < 0)) - slots.free_count
        if lacking <= 0:
            return False
        spares = slots.oldest(RECLAIMABLE, lacking)
        victims = slots.oldest(RETAINED, lacking - len(spares))
        if self._examined_at.take(victims).all() and not np.isin(victims, self._last_examined).any():
            return False
        self._lead, self._scanned_at = max(self._lead, len(keys)), -1
        return True

    def take_missed(self) -> tuple[Keys, int]:
        """Return their keys, since a disk may have them anyway, and how many more there were."""
        beyond, self._missed_beyond = self._missed_beyond, 0
        return self._missed.take(len(self._missed)), beyond

    def take_withdrawn(self) -> list[Keys]:
        withdrawn, self._withdrawn = self._withdrawn, []
        return withdrawn

    def scan(self) -> Due:
        """The pool may change meanwhile, since `examine` checks each slot again."""
        self._scanned_at = self._slots.stamped
        depth = max(self._slots.capacity // 4, round(self._lead), 1) - self._slots.free_count
        found = [Due(np.empty(0, np.intp), np.empty(0, np.int64))]
        for block_class in (RECLAIMABLE, RETAINED):
            if depth > 0:
                slots = np.flatnonzero((self._slots.states == block_class) & (self._slots.stamps > 0))
                stamps = self._slots.stamps.take(slots)
                near = stamps.argpartition(depth)[:depth] if len(slots) > depth else np.arange(len(slots))
                depth -= len(near)
                near = near[stamps[near] != self._examined_at.take(slots[near])]
                near = near[stamps[near].argsort()]
                found.append(Due(slots[near], stamps[near]))
        return Due(*map(np.concatenate, zip(*found, strict=True)))

    def examine(self, due: Due, *, reset_at: int) -> Blocks:
        """Return the blocks that are still where the scan found them."""
        slots = due.slots[(self._slots.stamps.take(due.slots) == due.stamps) & (due.stamps > 0)]
        slots = slots[np.sort(np.unique(slots, return_index=True)[1])]  # a scan sees a block twice if its class changes
        self._examined_at[slots], self._last_examined = self._slots.stamps.take(slots), slots
        return self._describe(slots[self._pool.written_at.take(slots) > reset_at])

    def look_up(self, keys: Keys, used_at: Stamps) -> Blocks:
        """Return those of a leaving pool's last copies that it still has."""
        slots = self._slots.find(keys)
        blocks = self._describe(slots[slots >= 0])
        return blocks._replace(used_at=used_at[slots >= 0], spare=np.zeros(len(blocks.keys), bool))

    def still_holds(self, blocks: Blocks, *, reset_at: int) -> Mask:
        unchanged: Mask = self._slots.generations.take(blocks.slots) == blocks.generations
        unchanged &= self._pool.written_at.take(blocks.slots) > reset_at
        return unchanged & (self._slots.states.take(blocks.slots) >= RETAINED)

    def _note_missed(self, keys: Keys) -> None:
        if len(keys):
            self._lead = max(self._lead, self._slots.capacity / 2)
            if len(self._missed) < _MOST_MISSED_KEYS:
                self._missed.append(keys)
            else:
                self._missed_beyond += len(keys)

    def _describe(self, slots: SlotIds) -> Blocks:
        table = self._slots
        spare = table.states.take(slots) == RECLAIMABLE
        return Blocks(table.keys.take(slots, 0), slots, table.generations.take(slots), table.stamps.take(slots), spare)
