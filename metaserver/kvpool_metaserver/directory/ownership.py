"""The directory's table: a row for each key that somebody holds, with one bit for each member. No I/O and no clock.

Invariant: a row is listed if and only if it has a bit set, and `_counts` is the number of its bits.
"""

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable, reserve_zeros, whole
from kvpool.protocol.keys import Keys
from kvpool_common.api.reports import MAX_MEMBERS, OwnerCounts, OwnerMasks

MAX_BLOCKS = 1 << 28


class DirectoryFull(Exception):
    pass


class Ownership:
    """Row 0 is never used, and stands for every unknown key."""

    def __init__(self, index_type: type[KeyTable] = KeyTable) -> None:
        self.keys: Keys = reserve_zeros(2 * MAX_BLOCKS, np.uint64).reshape(MAX_BLOCKS, 2)
        self._whole_keys = whole(self.keys)
        self._index = index_type(self.keys)
        self._words: list[NDArray[np.uint64]] = []
        self._counts = reserve_zeros(MAX_BLOCKS, np.uint16)
        self._free = reserve_zeros(MAX_BLOCKS, np.int32)
        self._free_count = 0
        self.rows_used = 1
        self.blocks_by_owners = np.zeros(MAX_MEMBERS + 2, np.int64)  # entry 0 means nothing

    def make_room_for(self, member: int) -> None:
        while len(self._words) <= member // 64:
            self._words.append(reserve_zeros(MAX_BLOCKS, np.uint64))

    def find(self, keys: Keys) -> Rows:
        return np.maximum(self._index.find(keys), 0)

    def masks(self, rows: Rows, members: int) -> OwnerMasks:
        """Return the owners of `rows`, among the set of `members` given as bits."""
        masks = np.empty((len(rows), len(self._words)), np.uint64)
        for position, word in enumerate(self._words):
            masks[:, position] = word.take(rows) & (members >> 64 * position & 2**64 - 1)
        return masks

    def counts(self, rows: Rows) -> OwnerCounts:
        return self._counts.take(rows)

    def add(self, member: int, keys: Keys) -> Rows:
        """Record that `member` holds distinct `keys`, and return their rows."""
        rows = self._index.find(keys)
        unknown = (rows < 0).nonzero()[0]
        if len(unknown):
            rows[unknown] = fresh = self._take_rows(len(unknown))
            self._whole_keys[fresh] = whole(keys).take(unknown)
            self._index.add(fresh)
        word, bit = self._word_and_bit(member)
        masks = word.take(rows)
        word[rows] = masks | bit
        self._recount(rows[(masks & bit) == 0], +1)
        return rows

    def remove(self, member: int, rows: Rows) -> Rows:
        """Remove `member` from distinct `rows`, and return those where it was an owner."""
        word, bit = self._word_and_bit(member)
        rows = rows.compress(word.take(rows) & bit)
        word[rows] ^= bit
        empty = rows[self._recount(rows, -1) == 0]
        self._index.remove(empty)
        self._free[self._free_count : self._free_count + len(empty)] = empty
        self._free_count += len(empty)
        return rows

    def rows_of(self, member: int, start: int, stop: int) -> Rows:
        word, bit = self._word_and_bit(member)
        return np.flatnonzero(word[start:stop] & bit) + start

    def _word_and_bit(self, member: int) -> tuple[NDArray[np.uint64], np.uint64]:
        return self._words[member // 64], np.uint64(1 << member % 64)

    def _recount(self, rows: Rows, step: int) -> OwnerCounts:
        before = self._counts.take(rows)
        after: OwnerCounts = before + 1 if step > 0 else before - 1
        self._counts[rows] = after
        lower = np.bincount(before if step > 0 else after) * step
        self.blocks_by_owners[: len(lower)] -= lower
        self.blocks_by_owners[1 : len(lower) + 1] += lower
        return after

    def _take_rows(self, count: int) -> Rows:
        reused = min(count, self._free_count)
        end = self.rows_used + count - reused
        if end > MAX_BLOCKS:
            raise DirectoryFull(f"The directory is full at {MAX_BLOCKS} distinct blocks. Split the pool.")
        self._free_count -= reused
        rows = np.concatenate([self._free[self._free_count :][:reused], np.arange(self.rows_used, end)])
        self.rows_used = end
        return rows
