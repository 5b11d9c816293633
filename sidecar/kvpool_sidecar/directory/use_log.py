"""The engines' lookups and saves, until a sample of them goes to the metaserver for the sizing curve.

A call costs one append here. Its keys are looked at later, with all the others.
"""

import threading

import numpy as np

from kvpool.protocol.keys import Keys
from kvpool_common.api.uses import CALL, MAX_LOGGED_KEYS, Uses

GATHER_SECONDS = 0.5

_KEYS_PER_CALL = 16  # take as much memory as its own record


class UseLog:
    """Any thread may note a call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: list[tuple[float, int, int, int, int]] = []  # as `CALL`
        self._keys: list[Keys] = []
        self._size = 0

    def note(self, keys: Keys, *, found: int | None, now: float) -> bool:
        """`found` is None for a save. Return whether this call has filled half of the log, which is then due."""
        count = len(keys)
        with self._lock:
            before = self._size
            if before >= MAX_LOGGED_KEYS or not count:
                return False
            self._calls.append((now, 0, 0, count, 0) if found is None else (now, count, found, count, found))
            self._keys.append(keys)
            self._size += count + _KEYS_PER_CALL
            return before < MAX_LOGGED_KEYS // 2 <= self._size

    def take(self, level: int, *, now: float) -> Uses | None:
        """Return None unless the log is due."""
        with self._lock:
            if not self._calls or (now - self._calls[0][0] < GATHER_SECONDS and self._size < MAX_LOGGED_KEYS // 2):
                return None
            calls, keys = self._calls, self._keys
            self._calls, self._keys, self._size = [], [], 0
        return Uses(np.array(calls, CALL), np.concatenate(keys)[:, 0], 0).at_level(level)

    def clear(self) -> None:
        with self._lock:
            self._calls, self._keys, self._size = [], [], 0
