"""The directory's table: a row for each key that somebody holds, with one bit for each member. No I/O and no clock.

Invariant: a row is listed if and only if it has a bit set, and `_counts` is the number of its bits.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable, reserve_zeros, whole
from kvpool.protocol.keys import Indices, Keys
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.reports import OwnerCounts, OwnerMasks

MAX_BLOCKS = 1 << 28

_WORDS = MAX_MEMBERS // 64
_BIT_OF = np.uint64(1) << np.arange(MAX_MEMBERS, dtype=np.uint64) % 64  # by member, within its word


class DirectoryFull(Exception):
    pass


def without(members: Indices, masks: OwnerMasks) -> OwnerMasks:
    """Clear one member's bit in each row of `masks`, in place."""
    masks.ravel()[np.arange(0, masks.size, masks.shape[1]) + (members >> 6)] &= ~_BIT_OF.take(members)
    return masks


class Ownership:
    """Row 0 is never used, and stands for every unknown key.

    `members` has a member's number for each key or row beside it. `among` is a set of members, as bits.
    """

    def __init__(self, index_type: type[KeyTable] = KeyTable) -> None:
        self.keys: Keys = reserve_zeros(2 * MAX_BLOCKS, np.uint64).reshape(MAX_BLOCKS, 2)
        self._whole_keys = whole(self.keys)
        self._index = index_type(self.keys)
        # Word by word, so that a word takes no memory until one of its members holds something.
        self._bits = reserve_zeros(_WORDS * MAX_BLOCKS, np.uint64)
        self._word_start_of = np.arange(MAX_MEMBERS) // 64 * MAX_BLOCKS
        self._words = self._bits.reshape(_WORDS, -1)[:0]  # those in use
        self._passed: NDArray[np.uint64] | None = None  # like the bits: owners that leave it to others to write
        self._counts = reserve_zeros(MAX_BLOCKS, np.uint16)
        self._free = reserve_zeros(MAX_BLOCKS, np.int32)
        self._free_count = 0
        self.rows_used = 1
        self.blocks_by_owners = np.zeros(MAX_MEMBERS + 2, np.int64)  # entry 0 means nothing

    @property
    def free_rows(self) -> int:
        return MAX_BLOCKS - self.rows_used + self._free_count

    def make_room_for(self, member: int) -> None:
        self._words = self._bits.reshape(_WORDS, -1)[: max(len(self._words), member // 64 + 1)]

    def find(self, keys: Keys) -> Rows:
        return np.maximum(self._index.find(keys), 0)

    def masks(self, rows: Rows, *, among: int, unless_passed: bool = False) -> OwnerMasks:
        words = self._words.take(rows, 1)
        if unless_passed and self._passed is not None:
            words &= ~self._passed.reshape(_WORDS, -1)[: len(words)].take(rows, 1)
        words &= self._as_words(among)[:, None]
        return np.ascontiguousarray(words.T)

    def note_passed(self, member: int, rows: Rows) -> None:
        """That lasts until the member's copy is removed."""
        if self._passed is None:
            self._passed = reserve_zeros(_WORDS * MAX_BLOCKS, np.uint64)
        self._passed[self._word_start_of[member] + rows] |= _BIT_OF[member]

    def counts(self, rows: Rows) -> OwnerCounts:
        return self._counts.take(rows)

    def add(self, members: Indices, keys: Keys) -> Rows:
        """Record that `members` hold distinct `keys`, and return their rows."""
        rows = self._index.find(keys)
        unknown = (rows < 0).nonzero()[0]
        if len(unknown):
            rows[unknown] = fresh = self._take_rows(len(unknown))
            self._whole_keys[fresh] = whole(keys).take(unknown)
            self._index.add(fresh)
        places, bits = self._word_start_of.take(members) + rows, _BIT_OF.take(members)
        before = self._bits.take(places)
        self._bits[places] = before | bits
        self._recount(rows[(before & bits) == 0], +1)
        return rows

    def remove(self, members: Indices, rows: Rows) -> tuple[Indices, Rows]:
        """Remove `members` from distinct `rows`, and return the pairs in which the member was an owner."""
        places, bits = self._word_start_of.take(members) + rows, _BIT_OF.take(members)
        before = self._bits.take(places)
        held = (before & bits).nonzero()[0]
        self._bits[places.take(held)] = (before ^ bits).take(held)
        if self._passed is not None:
            self._passed[places.take(held)] &= ~bits.take(held)
        members, rows = members.take(held), rows.take(held)
        empty = rows[self._recount(rows, -1) == 0]
        self._index.remove(empty)
        self._free[self._free_count : self._free_count + len(empty)] = empty
        self._free_count += len(empty)
        return members, rows

    def records(self, start: int, stop: int, *, among: int) -> Iterator[tuple[Indices, Rows]]:
        """Yield the members and rows of all records in that range of rows. No row comes twice in one batch."""
        for position, wanted in enumerate(self._as_words(among)):
            if not wanted:
                continue
            bits = self._words[position, start:stop] & wanted
            rows = np.arange(start, start + len(bits))
            while len(left := bits.nonzero()[0]):
                bits, rows = bits.take(left), rows.take(left)
                lowest = bits & -bits
                yield np.bitwise_count(lowest - 1).astype(np.intp) + 64 * position, rows
                bits ^= lowest

    def _as_words(self, members: int) -> NDArray[np.uint64]:
        return np.frombuffer(members.to_bytes(8 * len(self._words), "little"), np.uint64)

    def _recount(self, rows: Rows, step: int) -> OwnerCounts:
        before = self._counts.take(rows)
        after: OwnerCounts = before + 1 if step > 0 else before - 1
        self._counts[rows] = after
        lower = np.bincount(before if step > 0 else after) * step
        self.blocks_by_owners[: len(lower)] -= lower
        self.blocks_by_owners[1 : len(lower) + 1] += lower
        return after

    def _take_rows(self, count: int) -> Rows:
        if count > self.free_rows:
            raise DirectoryFull(f"The directory is full at {MAX_BLOCKS} distinct blocks. Split the pool.")
        reused = min(count, self._free_count)
        end = self.rows_used + count - reused
        self._free_count -= reused
        rows = np.concatenate([self._free[self._free_count :][:reused], np.arange(self.rows_used, end)])
        self.rows_used = end
        return rows
