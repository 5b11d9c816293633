"""Which key is in which row of a pod's disk, and which block was used longest ago. No I/O and no clock.

A row takes about 42 bytes: its key, its cells in the key table, and the time of its last use. There is no queue of
rows. The next victims are found by one pass over those times, which serves for a sixty-fourth of the disk.

Invariant: a row is in the key table if and only if it is ready or being written, and no key is there twice.
"""

import math

import numpy as np

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable, reserve_zeros, whole
from kvpool.protocol.keys import Keys, Mask, distinct
from kvpool_sidecar.cache.recency import Stamps

NO_ROWS: Rows = np.empty(0, np.intp)

# In place of a time. A row with 0 is free, or stands for no place on the disk.
_WRITING, _WITHDRAWN_WHILE_WRITING = -1, -2
_SHARE_OF_A_PASS = 64
_SAMPLE = 4096

# Keys that have come or gone, or rows whose blocks have all come at once.
DiskChange = Keys | range


class DiskIndex:
    """Rows lie below `most_rows`, and count once they are added. The keys and the rows of a call are distinct."""

    def __init__(self, most_rows: int, *, index_type: type[KeyTable] = KeyTable) -> None:
        self.keys: Keys = reserve_zeros(2 * most_rows, np.uint64).reshape(most_rows, 2)
        self.stamps: Stamps = reserve_zeros(most_rows, np.int64)
        self.capacity = self.blocks = self.end = 0  # no row from `end` on was ever added
        self._table = index_type(self.keys)
        self._free = NO_ROWS
        self._victims, self._victims_stamps = NO_ROWS, np.empty(0, np.int64)
        self._changes: list[DiskChange] = []
        self._last_victim_used_at = 0

    def keeps_for(self, now: int) -> float:
        """Return for how many seconds an unused block lasts here."""
        return max(0, now - self._last_victim_used_at) / 1e9 if self._last_victim_used_at else math.inf

    @property
    def free_count(self) -> int:
        return len(self._free)

    def take_changes(self) -> list[DiskChange]:
        changes, self._changes = self._changes, []
        return changes

    def find(self, keys: Keys) -> Rows:
        """Return each key's row if it is ready, or else -1."""
        if not self.blocks:
            return np.full(len(keys), -1)
        rows = self._table.find(keys)
        rows[self.stamps.take(rows) <= 0] = -1
        return rows

    def ready(self, rows: range) -> Rows:
        return np.flatnonzero(self.stamps[rows.start : rows.stop] > 0) + rows.start

    def add_rows(self, start: int, keys: Keys, stamps: Stamps) -> None:
        """Those with a stamp of 0 are free, and so is one whose key is here already."""
        listed = np.flatnonzero(stamps > 0)
        listed = listed[self._table.find(keys.take(listed, 0)) < 0]
        if distinct(new := keys.take(listed, 0)) is not new:  # after a kill, a table may be part old and part new
            listed = listed[np.argsort(-stamps[listed])]
            listed = listed[np.unique(keys[listed], axis=0, return_index=True)[1]]
        rows = listed + start
        whole(self.keys)[rows], self.stamps[rows] = whole(keys).take(listed), stamps.take(listed)
        self._table.add(rows)
        added = range(start, start + len(keys))
        self._free = np.concatenate([self._free, np.flatnonzero(self.stamps[start : added.stop] == 0) + start])
        self.capacity, self.blocks = self.capacity + len(added), self.blocks + len(rows)
        self.end, self._victims, self._last_victim_used_at = max(self.end, added.stop), NO_ROWS, 0
        if len(rows):
            self._changes.append(added)

    def drop_rows(self, rows: range) -> None:
        """None of them may be being written."""
        self._unlist(self.ready(rows))
        self._free = self._free[(self._free < rows.start) | (self._free >= rows.stop)]
        self.capacity, self._last_victim_used_at = self.capacity - len(rows), 0

    def refresh(self, keys: Keys, used_at: Stamps) -> Rows:
        """Return what `find` does."""
        rows = self.find(keys)
        here = rows[rows >= 0]
        self.stamps[here] = np.maximum(self.stamps.take(here), used_at[rows >= 0])
        return rows

    def use(self, chain: Keys, *, now: int) -> Rows:
        """Refresh a chain so that its head goes last."""
        return self.refresh(chain, now - np.arange(len(chain)))

    def remove(self, rows: Rows) -> None:
        """Free ready rows."""
        self._unlist(rows)
        self._free = np.concatenate([rows, self._free])

    def withdraw(self, keys: Keys) -> Rows:
        """Remove the blocks, void their open writes, and return the rows that were ready."""
        rows = self._table.find(keys)
        rows = rows[rows >= 0]
        is_writing: Mask = self.stamps.take(rows) == _WRITING
        self._table.remove(rows[is_writing])
        self.stamps[rows[is_writing]] = _WITHDRAWN_WHILE_WRITING
        self.remove(rows[~is_writing])
        return rows[~is_writing]

    def begin_writes(self, keys: Keys) -> Rows:
        """Evict for as many leading keys as the disk can hold. None may be here. The rows rise, and so form runs."""
        rows, self._free = self._free[: len(keys)], self._free[len(keys) :]
        while len(rows) < len(keys) and self.blocks:
            victims = self._next_victims(len(keys) - len(rows))
            self._last_victim_used_at = int(self.stamps.take(victims).max(initial=self._last_victim_used_at))
            self._unlist(victims)
            rows = np.concatenate([rows, victims])
        rows = np.sort(rows)
        whole(self.keys)[rows], self.stamps[rows] = whole(keys[: len(rows)]), _WRITING
        self._table.add(rows)
        return rows

    def end_writes(self, rows: Rows, written: Mask, used_at: Stamps) -> None:
        is_open = self.stamps.take(rows) == _WRITING
        ready = is_open & written
        self._table.remove(rows[is_open & ~written])
        self.stamps[rows] = np.where(ready, used_at, 0)
        self.blocks += int(np.count_nonzero(ready))
        if not ready.all():
            self._free = np.concatenate([rows[~ready], self._free])

    def note_claimed(self, keys: Keys) -> None:
        """The directory lists these here since it has asked for them. It must hear which have come, and which not."""
        if len(keys):
            self._changes.append(keys)

    def _unlist(self, rows: Rows) -> None:
        if len(rows):
            self._changes.append(self.keys.take(rows, 0))
            self._table.remove(rows)
            self.stamps[rows] = 0
            self.blocks -= len(rows)

    def _next_victims(self, count: int) -> Rows:
        """Return up to `count` of the oldest ready rows, and perhaps none this time."""
        if not len(self._victims):
            self._list_victims(max(count, self.blocks // _SHARE_OF_A_PASS))
        rows, self._victims = self._victims[:count], self._victims[count:]
        stamps, self._victims_stamps = self._victims_stamps[:count], self._victims_stamps[count:]
        unchanged: Mask = self.stamps.take(rows) == stamps
        return rows[unchanged]

    def _list_victims(self, about: int) -> None:
        stamps = self.stamps[: self.end]
        sample = stamps[:: max(1, self.blocks // _SAMPLE)]
        sample = np.sort(sample[sample > 0])
        rank = len(sample) * about // self.blocks
        newest = sample[rank] if rank < len(sample) else stamps.max()
        rows = np.flatnonzero((stamps > 0) & (stamps <= newest))
        self._victims = rows[stamps.take(rows).argsort(kind="stable")]
        self._victims_stamps = stamps.take(self._victims)
