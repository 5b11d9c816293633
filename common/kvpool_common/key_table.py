"""Find the rows of a batch of keys, with no Python object per key and no long pause.

A key lives in one of two buckets of eight cells, named by its two words. A cell holds a one-byte tag and a row, and
each row remembers its cell, so a removal clears one byte and leaves no tombstone. The table grows by splitting a few
buckets at a time (linear hashing), in address space that costs nothing until it is touched.

Invariant: every listed row is in exactly one cell of its key's two buckets, or in the overflow.
"""

import mmap
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool._keys import Indices, Keys

Scalar = TypeVar("Scalar", bound=np.generic)

_CELLS = 8
_KEYS_PER_BUCKET = 3  # at this load both buckets are full for less than one key in a hundred million
_SPLIT_STEP = 512
_MAP_NORESERVE = 0x4000

# As arrays, since numpy converts a Python number at every use, which costs as much as a small batch's work.
_CELL_BITS, _CELL_MASK, _PAIR_BITS = np.array(3), np.array(_CELLS - 1), np.array(4)
_BOTH_TRUE = np.array(0x0101, np.uint16)  # two booleans, read as one number
# By a key's tag byte: its tag, once for each cell that the key may be in. 0 marks an empty cell.
_TAGS = np.arange(256, dtype=np.uint8).clip(1)[:, None].repeat(2 * _CELLS, 1)


def _choices() -> NDArray[np.uint8]:
    """For each set of empty cells in two buckets, as 16 bits, the one to take. Alternating keeps the buckets level."""
    sets, choices = np.arange(1 << 2 * _CELLS, dtype=np.uint16), np.zeros(1 << 2 * _CELLS, np.uint8)
    for cell in reversed(np.arange(2 * _CELLS).reshape(2, _CELLS).T.ravel().tolist()):
        choices[sets & (1 << cell) != 0] = cell
    return choices


_CHOICES = _choices()


def reserve_zeros(length: int, dtype: type[Scalar]) -> NDArray[Scalar]:
    """Return zeros that take memory only where they are written."""
    size = max(1, length) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype, length)


def whole(keys: Keys) -> NDArray[np.void]:
    """View each key as one item, which numpy scatters several times faster than rows of two."""
    return keys.view("V16")[:, 0]


class Places(NamedTuple):
    """A cell for each row of a batch. It may be full, or chosen for two rows."""

    cells: Indices
    tags: NDArray[np.uint8]


class KeyTable:
    """An index over the caller's column of keys. The caller fills a row before it is added, and chooses the rows."""

    def __init__(self, column: Keys, *, expected: int = 0) -> None:
        self._column = column
        self._most_buckets = len(column) // _KEYS_PER_BUCKET + _SPLIT_STEP
        cells = self._most_buckets * _CELLS + 1  # the last one stands in for the cell of an overflowing row
        self._tags = reserve_zeros(cells, np.uint8)
        self._tags_by_bucket = self._tags[:-1].view(np.uint64)
        self._rows = reserve_zeros(cells, np.int32)
        self._cell_of = reserve_zeros(len(column), np.int32)
        self._overflow: dict[bytes, int] = {}
        self._count = 0
        self._resize(expected // _KEYS_PER_BUCKET + _SPLIT_STEP)

    def __len__(self) -> int:
        return self._count

    def find(self, keys: Keys) -> Indices:
        """Return each key's row, or -1."""
        buckets = self._buckets_of(keys)
        matches = (self._tags_by_bucket.take(buckets).view(np.uint8) == _tags_of(keys)).ravel().nonzero()[0]
        found = np.empty(len(keys), np.intp)
        found.fill(-1)
        if len(matches):
            asked = matches >> _PAIR_BITS
            rows = self._rows.take(_cells_at(matches, buckets)).astype(np.intp)
            equal = (self._column.take(rows, 0) == keys.take(asked, 0)).ravel().view(np.uint16) == _BOTH_TRUE
            found[asked[equal]] = rows[equal]
        if self._overflow:
            for position in (found < 0).nonzero()[0]:
                found[position] = self._overflow.get(keys[position].tobytes(), -1)
        return found

    def places_for(self, rows: Indices) -> Places:
        """Do most of the work of adding `rows` ahead. The result holds until the next `add`."""
        keys = self._column.take(rows, 0)
        buckets = self._buckets_of(keys)
        empty = np.packbits(np.logical_not(self._tags_by_bucket.take(buckets).view(np.uint8)), bitorder="little")
        chosen = np.arange(0, 2 * _CELLS * len(rows), 2 * _CELLS) + _CHOICES.take(empty.view("<u2"))
        return Places(_cells_at(chosen, buckets), _tags_of(keys)[:, 0])

    def add(self, rows: Indices, places: Places | None = None) -> None:
        """List rows whose keys are distinct and not yet listed."""
        self._count += len(rows)
        while self._count > self._buckets * _KEYS_PER_BUCKET:
            self._split()
            places = None
        while len(rows):
            rows, places = self._place(rows, *(places or self.places_for(rows))), None

    def remove(self, rows: Indices) -> None:
        """Unlist distinct rows, before their keys are overwritten."""
        cells = self._cell_of.take(rows)
        self._tags.put(cells, 0)
        self._count -= len(rows)
        if self._overflow:
            for row in rows[cells < 0]:
                del self._overflow[self._column[row].tobytes()]

    def _place(self, rows: Indices, cells: Indices, tags: NDArray[np.uint8]) -> Indices:
        """Return the rows that lost a cell to another row of the batch."""
        occupied = self._tags.take(cells)
        if np.count_nonzero(occupied):
            self._overflow.update((self._column[row].tobytes(), int(row)) for row in rows[occupied != 0])
            self._cell_of[rows[occupied != 0]] = -1
            return rows.compress(occupied == 0)
        self._rows[cells] = rows
        self._cell_of[rows] = cells
        lost = self._rows.take(cells) != rows
        if not np.count_nonzero(lost):
            self._tags[cells] = tags
            return rows[:0]
        self._tags[cells[~lost]] = tags[~lost]
        return rows.compress(lost)

    def _buckets_of(self, keys: Keys) -> Indices:
        buckets: Indices = keys.view(np.intp) & self._mask
        buckets -= (buckets > self._last_bucket) * self._half  # not split yet
        return buckets

    def _resize(self, buckets: int) -> None:
        half = 1 << (buckets.bit_length() - 1)
        self._buckets = buckets
        self._half, self._mask, self._last_bucket = np.array(half), np.array(2 * half - 1), np.array(buckets - 1)

    def _split(self) -> None:
        half = int(self._half)
        first = self._buckets - half
        count = min(_SPLIT_STEP, half - first, self._most_buckets - self._buckets)
        self._resize(self._buckets + count)
        cells = self._tags[first * _CELLS : (first + count) * _CELLS].nonzero()[0] + first * _CELLS
        homes = self._buckets_of(self._column.take(self._rows[cells], 0))
        leaving = cells[(homes != (cells >> _CELL_BITS)[:, None]).view(np.uint16).ravel() == _BOTH_TRUE]
        arriving = leaving + half * _CELLS
        self._tags[arriving], self._rows[arriving] = self._tags[leaving], self._rows[leaving]
        self._cell_of[self._rows[leaving]] = arriving
        self._tags[leaving] = 0


def _cells_at(positions: Indices, buckets: Indices) -> Indices:
    """Turn positions among the cells of `buckets`, laid end to end, into cells of the table."""
    cells: Indices = (buckets.take(positions >> _CELL_BITS) << _CELL_BITS) + (positions & _CELL_MASK)
    return cells


def _tags_of(keys: Keys) -> NDArray[np.uint8]:
    return _TAGS.take(keys.view(np.uint8)[:, 7], 0)
