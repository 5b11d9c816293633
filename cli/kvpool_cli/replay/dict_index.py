"""A key table for simulations, whose batches are so small that the real one spends its time starting numpy calls."""

import itertools

import numpy as np

from kvpool._keys import Indices, Keys
from kvpool_common.key_table import KeyTable, whole


class DictIndex(KeyTable):
    """Gives the same answers. A daemon could not use it, since a large dict pauses for seconds when it grows."""

    def __init__(self, column: Keys, *, expected: int = 0) -> None:
        self._whole_keys = whole(column)
        self._row_of: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._row_of)

    def find(self, keys: Keys) -> Indices:
        return np.fromiter(map(self._row_of.get, whole(keys).tolist(), itertools.repeat(-1)), np.intp, len(keys))

    def add(self, rows: Indices) -> None:
        self._row_of.update(zip(self._whole_keys.take(rows).tolist(), rows.tolist(), strict=True))

    def remove(self, rows: Indices) -> None:
        for key in self._whole_keys.take(rows).tolist():
            del self._row_of[key]
