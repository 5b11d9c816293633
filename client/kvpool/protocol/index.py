"""Find the rows of a batch of keys, with no Python object per key. This is the half of the key table that only reads.

A key lives in one of two buckets of eight cells, named by its two words. A cell holds a one-byte tag and a row. The
sidecar shares its cells with its engines, which read them without a lock: what they find is a hint, and only a lease
makes it certain.
"""

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Indices, Keys
from kvpool.protocol.layout import Bytes

Rows = NDArray[np.intp]  # of the column of keys that a table indexes: slots in a sidecar, records in the directory

CELLS = 8
KEYS_PER_BUCKET = 3  # at this load both buckets are full for less than one key in a hundred million
SPARE_BUCKETS = 512

# As arrays, since numpy converts a Python number at every use, which costs as much as a small batch's work.
CELL_BITS, _CELL_MASK, _PAIR_BITS = np.array(3), np.array(CELLS - 1), np.array(4)
BOTH_TRUE = np.array(0x0101, np.uint16)  # two booleans, read as one number

# By a key's tag byte: its tag, once for each cell that the key may be in. 0 marks an empty cell.
_TAGS = np.arange(256, dtype=np.uint8).clip(1)[:, None].repeat(2 * CELLS, 1)


class KeyFinder:
    """`memory` has `index_bytes(len(column))` bytes. The buckets in use are those for `expected` keys."""

    def __init__(self, column: Keys, memory: Bytes, *, expected: int) -> None:
        cells = _cells_for(len(column))
        self._column = column
        self._tags, self._rows = memory[:cells], memory[cells:].view(np.int32)
        self._tags_by_bucket = self._tags.view(np.uint64)
        self._resize(buckets_for(expected))

    def find(self, keys: Keys) -> Rows:
        """Return each key's row, or -1."""
        buckets = self._buckets_of(keys)
        matches = (self._tags_by_bucket.take(buckets).view(np.uint8) == tags_of(keys)).ravel().nonzero()[0]
        found = np.empty(len(keys), np.intp)
        found.fill(-1)
        if len(matches):
            asked = matches >> _PAIR_BITS
            rows = self._rows.take(cells_at(matches, buckets)).astype(np.intp)
            listed = self._column.take(rows, 0, mode="clip")  # no cell, however damaged, may raise in an engine
            equal = (listed == keys.take(asked, 0)).ravel().view(np.uint16) == BOTH_TRUE
            found[asked[equal]] = rows[equal]
        return found

    def _buckets_of(self, keys: Keys) -> Indices:
        buckets: Indices = keys.view(np.intp) & self._mask
        buckets -= (buckets > self._last_bucket) * self._half  # not split yet
        return buckets

    def _resize(self, buckets: int) -> None:
        half = 1 << (buckets.bit_length() - 1)
        self._buckets = buckets
        self._half, self._mask, self._last_bucket = np.array(half), np.array(2 * half - 1), np.array(buckets - 1)


def buckets_for(keys: int) -> int:
    return keys // KEYS_PER_BUCKET + SPARE_BUCKETS


def index_bytes(rows: int) -> int:
    return _cells_for(rows) * (1 + 4)


def cells_at(positions: Indices, buckets: Indices) -> Indices:
    """Turn positions among the cells of `buckets`, laid end to end, into cells of the table."""
    cells: Indices = (buckets.take(positions >> CELL_BITS) << CELL_BITS) + (positions & _CELL_MASK)
    return cells


def tags_of(keys: Keys) -> NDArray[np.uint8]:
    return _TAGS.take(keys.view(np.uint8)[:, 7], 0)


def _cells_for(rows: int) -> int:
    return (buckets_for(rows) + 1) * CELLS  # the last one stands in for the cell of a row that fits in no bucket
