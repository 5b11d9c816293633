"""Follow which blocks the pool holds, by reading its slot table. The sidecar does nothing for this.

A ready slot's check depends on its key, and is 0 for any other slot. So one pass over that column finds what has
changed. The sidecar writes meanwhile, and what one pass reads half done, the next one corrects.

Invariant: whenever `holds` would change its answer for a key, an `update` yields that key.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kvpool.protocol.index import KeyFinder
from kvpool.protocol.key_table import whole
from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import SlotIds, SlotTable
from kvpool.session.forgotten import Forgotten

_PIECE = 1 << 14  # keys, so that other threads soon get the interpreter's lock


@dataclass(frozen=True, slots=True)
class PoolContents:
    """A live view of what an engine can load. Do not keep it: it holds the pool's memory."""

    table: SlotTable
    index: KeyFinder
    forgotten: Forgotten | None

    @property
    def slots(self) -> int:
        return len(self.table.checks)


class PoolWatch:
    """In each call, `contents` has this many slots, or is None for a pool that cannot be used."""

    def __init__(self, slots: int) -> None:
        self._checks = np.zeros(slots, np.uint32)  # as last seen
        self._is_forgotten = np.zeros(slots, bool)  # as last seen
        self._keys = np.zeros((slots, 2), np.uint64)
        self._forgotten: Forgotten | None = None

    def update(self, contents: PoolContents | None) -> Iterator[Keys]:
        """Yield the keys that may have come or gone since the last call."""
        if contents is None:
            changed = np.flatnonzero(self._checks)
        elif contents.forgotten is self._forgotten:
            differs = contents.table.checks != self._checks
            if self._forgotten and self._is_forgotten.any():  # a key that is saved anew may get the same slot and check
                differs |= self._is_forgotten & (contents.table.generations != self._forgotten.generations)
            changed = np.flatnonzero(differs)
        else:
            changed, self._forgotten = np.arange(contents.slots), contents.forgotten
        for start in range(0, len(changed), _PIECE):
            slots = changed[start : start + _PIECE]
            gone = self._keys[slots[self._checks[slots] != 0]]
            self._checks[slots], self._is_forgotten[slots] = 0, False
            yield np.concatenate([gone, self._take_in(contents, slots)]) if contents else gone

    def holds(self, contents: PoolContents | None, keys: Keys) -> Mask:
        if contents is None:
            return np.zeros(len(keys), bool)
        slots = contents.index.find(keys).clip(0, contents.slots - 1)
        held: Mask = (self._checks[slots] != 0) & ~self._is_forgotten[slots] & (whole(self._keys)[slots] == whole(keys))
        return held

    def _take_in(self, contents: PoolContents, slots: SlotIds) -> Keys:
        """A block that the index does not list yet is looked at again in the next pass."""
        table = contents.table
        if contents.forgotten:
            self._is_forgotten[slots] = table.generations[slots] == contents.forgotten.generations[slots]
        checks = table.checks[slots]  # before the keys, so that the next pass sees a key that has changed since
        keys = table.keys[slots]
        ready = (checks != 0) & (contents.index.find(keys) == slots)
        self._checks[slots[ready]], self._keys[slots[ready]] = checks[ready], keys[ready]
        self._is_forgotten[slots[~ready]] = False
        return keys.compress(ready, 0)
