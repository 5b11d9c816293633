"""Keep the descriptions of blocks, by pool key, in packed columns. No I/O and no clock.

A description also stays for a while without its block: the save may be under way, or another rank of the pod or a
leaving pod may bring the block back. When room is needed, those that were used longest ago go first.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.key_table import KeyTable, reserve_zeros
from kvpool.protocol.keys import Keys, Mask


class Descriptions(NamedTuple):
    """Of distinct blocks, with each parent before its children."""

    keys: Keys
    parents: Keys  # zeros for the first block of a prefix
    hashes: NDArray[np.void]
    tokens: NDArray[np.uint32]  # a row for each block
    extras: NDArray[np.object_]


class Catalog:
    def __init__(self, capacity: int, *, hash_bytes: int, block_tokens: int) -> None:
        self.capacity = capacity
        self.end = 0  # no row from here on was ever used
        self.keys = reserve_zeros(2 * capacity, np.uint64).reshape(capacity, 2)
        self.parents = reserve_zeros(2 * capacity, np.uint64).reshape(capacity, 2)
        self.hashes = reserve_zeros(capacity * hash_bytes, np.uint8).view(f"V{hash_bytes}")
        self.tokens = reserve_zeros(capacity * block_tokens, np.uint32).reshape(capacity, block_tokens)
        self.extras = np.empty(capacity, object)
        self.adapters = reserve_zeros(capacity, np.int32)
        self.first_use = reserve_zeros(capacity, np.int64)  # counted in blocks, so it orders parents before children
        self._last_use = reserve_zeros(capacity, np.int64)
        self._uses = 0
        self._index = KeyTable(self.keys)
        self._free = np.arange(capacity, dtype=np.int32)

    def find(self, keys: Keys) -> Rows:
        """Return each key's row, or -1."""
        return self._index.find(keys)

    def has_room(self, count: int) -> bool:
        return count <= len(self._free)

    def add(self, blocks: Descriptions, adapter: int) -> Rows:
        """Return their rows. There must be room for all of them."""
        rows = self.find(blocks.keys)
        new = np.flatnonzero(rows < 0)
        rows[new], self._free = self._free[: len(new)], self._free[len(new) :]
        new_rows = rows[new]
        self.end = max(self.end, int(new_rows.max(initial=-1)) + 1)
        self.keys[new_rows], self.parents[new_rows] = blocks.keys[new], blocks.parents[new]
        self.hashes[new_rows], self.tokens[new_rows] = blocks.hashes[new], blocks.tokens[new]
        self.extras[new_rows] = blocks.extras[new]
        self._index.add(new_rows)
        self.adapters[rows] = adapter
        self.first_use[new_rows] = self._uses + new
        self._uses += len(rows)
        self._last_use[rows] = self._uses - np.arange(len(rows))  # a tail is of no use without its head
        return rows

    def oldest(self, count: int, *, among: Mask) -> Rows:
        rows = np.flatnonzero(among & (self._last_use > 0))
        return rows[self._last_use[rows].argpartition(count)[:count]] if len(rows) > count else rows

    def forget(self, rows: Rows) -> None:
        self._index.remove(rows)
        self._last_use[rows], self.extras[rows] = 0, None
        self._free = np.concatenate([self._free, rows.astype(np.int32)])
