"""Keep an index of keys in the cells that `kvpool.protocol.index` reads, with no long pause.

Each row remembers its cell, so a removal clears one byte and leaves no tombstone. The table grows by splitting a few
buckets at a time (linear hashing), in address space that costs nothing until it is touched.

Invariant: every listed row is in exactly one cell of its key's two buckets, or in the overflow.
"""

import mmap
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import (
    BOTH_TRUE,
    CELL_BITS,
    CELLS,
    KEYS_PER_BUCKET,
    KeyFinder,
    Rows,
    buckets_for,
    cells_at,
    index_bytes,
    tags_of,
)
from kvpool.protocol.keys import Keys
from kvpool.protocol.layout import Bytes

Scalar = TypeVar("Scalar", bound=np.generic)

_SPLIT_STEP = 512
_MAP_NORESERVE = 0x4000


def _choices() -> NDArray[np.uint8]:
    """For each set of empty cells in two buckets, as 16 bits, the one to take. Alternating keeps the buckets level."""
    sets, choices = np.arange(1 << 2 * CELLS, dtype=np.uint16), np.zeros(1 << 2 * CELLS, np.uint8)
    for cell in reversed(np.arange(2 * CELLS).reshape(2, CELLS).T.ravel().tolist()):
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


class KeyTable(KeyFinder):
    """An index over the caller's column of keys. The caller fills a row before it is added, and chooses the rows."""

    def __init__(self, column: Keys, *, expected: int = 0) -> None:
        super().__init__(column, self._reserve(index_bytes(len(column))), expected=expected)
        self._most_buckets = buckets_for(len(column))
        self._cell_of = reserve_zeros(len(column), np.int32)
        self._overflow: dict[bytes, int] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def find(self, keys: Keys) -> Rows:
        found = super().find(keys)
        if self._overflow:
            for position in (found < 0).nonzero()[0]:
                found[position] = self._overflow.get(keys[position].tobytes(), -1)
        return found

    def add(self, rows: Rows) -> None:
        """List rows whose keys are distinct and not yet listed."""
        self._count += len(rows)
        while self._count > self._buckets * KEYS_PER_BUCKET:
            self._split()
        while len(rows):
            rows = self._place(rows)

    def remove(self, rows: Rows) -> None:
        """Unlist distinct rows, before their keys are overwritten."""
        cells = self._cell_of.take(rows)
        self._tags.put(cells, 0)
        self._count -= len(rows)
        if self._overflow:
            for row in rows[cells < 0]:
                del self._overflow[self._column[row].tobytes()]

    def _place(self, rows: Rows) -> Rows:
        """Put each row in an empty cell of its buckets. Return those that lost their cell to another of the batch."""
        keys = self._column.take(rows, 0)
        buckets, tags = self._buckets_of(keys), tags_of(keys)[:, 0]
        empty = np.packbits(np.logical_not(self._tags_by_bucket.take(buckets).view(np.uint8)), bitorder="little")
        chosen = np.arange(0, 2 * CELLS * len(rows), 2 * CELLS) + _CHOICES.take(empty.view("<u2"))
        cells = cells_at(chosen, buckets)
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

    def _reserve(self, size: int) -> Bytes:
        return reserve_zeros(size, np.uint8)

    def _split(self) -> None:
        half = int(self._half)
        first = self._buckets - half
        count = min(_SPLIT_STEP, half - first, self._most_buckets - self._buckets)
        self._resize(self._buckets + count)
        cells = self._tags[first * CELLS : (first + count) * CELLS].nonzero()[0] + first * CELLS
        homes = self._buckets_of(self._column.take(self._rows[cells], 0))
        leaving = cells[(homes != (cells >> CELL_BITS)[:, None]).view(np.uint16).ravel() == BOTH_TRUE]
        arriving = leaving + half * CELLS
        self._tags[arriving], self._rows[arriving] = self._tags[leaving], self._rows[leaving]
        self._cell_of[self._rows[leaving]] = arriving
        self._tags[leaving] = 0
