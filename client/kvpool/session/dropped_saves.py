"""The blocks that an engine has given up saving, until a sidecar can be told.

A save names blocks that the pool may have already, and a commit may arrive although its answer does not. So the keys
are kept, and only those that the pool turns out to lack are counted.
"""

import threading

import numpy as np

from kvpool.protocol.index import KeyFinder
from kvpool.protocol.keys import KEY_BYTES, MAX_KEYS, Keys, distinct, unpack_keys


class DroppedSaves:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._packed = bytearray()
        self._overflow = 0  # blocks whose keys found no room, and which count unchecked

    def add(self, keys: Keys) -> None:
        with self._lock:
            kept = keys[: MAX_KEYS - len(self._packed) // KEY_BYTES]
            self._packed += kept.tobytes()
            self._overflow += len(keys) - len(kept)

    def take(self, index: KeyFinder) -> int:
        with self._lock:
            packed, self._packed = bytes(self._packed), bytearray()
            overflow, self._overflow = self._overflow, 0
        return overflow + int(np.count_nonzero(index.find(distinct(unpack_keys(packed))) < 0)) if packed else 0
