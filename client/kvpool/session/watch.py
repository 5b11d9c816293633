"""Follow which blocks the pool holds, by reading its slot table. The sidecar does nothing for this.

A ready slot's check depends on its key, and is 0 for any other slot. So one pass over that column finds what has
changed. The sidecar writes meanwhile, and what one pass reads half done, the next one corrects.

Invariant: whenever `holds` would change its answer for a key, an `update` yields that key.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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

    def checks(self) -> NDArray[np.uint32]:
        if self.forgotten is None:
            return self.table.checks
        checks: NDArray[np.uint32] = self.table.checks * (self.table.generations != self.forgotten.generations)
        return checks


class PoolWatch:
    """In each call, `contents` has this many slots, or is None for a pool that cannot be used."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._checks = np.zeros(slots, np.uint32)
        self._keys = np.zeros((slots, 2), np.uint64)

    def update(self, contents: PoolContents | None) -> Iterator[Keys]:
        """Yield the keys that have come or gone since the last call."""
        checks = contents.checks() if contents else np.zeros(self._slots, np.uint32)
        changed = np.flatnonzero(checks != self._checks)
        for start in range(0, len(changed), _PIECE):
            slots = changed[start : start + _PIECE]
            gone = self._keys[slots[self._checks[slots] != 0]]
            self._checks[slots] = 0
            yield np.concatenate([gone, self._take_in(contents, slots, checks[slots])]) if contents else gone

    def holds(self, contents: PoolContents | None, keys: Keys) -> Mask:
        if contents is None:
            return np.zeros(len(keys), bool)
        slots = contents.index.find(keys).clip(0, self._slots - 1)
        held: Mask = (self._checks[slots] != 0) & (whole(self._keys)[slots] == whole(keys))
        return held

    def _take_in(self, contents: PoolContents, slots: SlotIds, checks: NDArray[np.uint32]) -> Keys:
        """A slot that the index does not list yet is left for the next pass."""
        keys = contents.table.keys[slots]
        ready = (checks != 0) & (contents.index.find(keys) == slots)
        self._checks[slots[ready]], self._keys[slots[ready]] = checks[ready], keys[ready]
        return keys.compress(ready, 0)
