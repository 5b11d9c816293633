"""A key table for simulations. Their batches are so small that hashing would take two fifths of the time."""

import numpy as np

from kvpool.protocol.key_table import KeyTable, reserve_zeros
from kvpool.protocol.keys import Indices, Keys
from kvpool_metaserver.directory.ownership import MAX_BLOCKS


def numbered_keys(count: int) -> Keys:
    keys = np.zeros((count, 2), np.uint64)
    keys[:, 0] = np.arange(count)
    return keys


class NumberIndex(KeyTable):
    """For `numbered_keys` alone: a key's first word is its place in an array."""

    def __init__(self, column: Keys, *, expected: int = 0) -> None:
        self._numbers = column.view(np.intp)[:, 0]
        self._row_after = reserve_zeros(MAX_BLOCKS, np.intp)  # plus one, so that untouched memory is no row
        self._listed = 0

    def __len__(self) -> int:
        return self._listed

    def find(self, keys: Keys) -> Indices:
        return self._row_after[keys.view(np.intp)[:, 0]] - 1

    def add(self, rows: Indices) -> None:
        self._row_after[self._numbers[rows]] = rows + 1
        self._listed += len(rows)

    def remove(self, rows: Indices) -> None:
        self._row_after[self._numbers[rows]] = 0
        self._listed -= len(rows)
