"""Remember which keys have come to a pod's disk or left it, until an engine asks. No I/O and no clock.

An engine follows only the blocks that it has used, which may be few of the disk's. So the journal lists neither what
was there before it, nor what arrives in bulk. It says that it has a gap, and the engine asks about its blocks again.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool_sidecar.cache.disk_index import DiskChange

_MOST_KEYS = 1 << 16


class DiskJournal:
    def __init__(self) -> None:
        self._changed: deque[Keys] = deque()
        self._has_gap = True
        self.backlog = 0  # in keys

    def follow(self, changes: Iterable[DiskChange]) -> None:
        for change in changes:
            if isinstance(change, range) or self.backlog + len(change) > _MOST_KEYS:
                self._changed, self.backlog, self._has_gap = deque(), 0, True
            else:
                self._changed.append(change)
                self.backlog += len(change)

    def take(self, most: int) -> tuple[Keys, bool]:
        """Return the next keys, and whether any were left out since the last call."""
        parts = [NO_KEYS]
        while self._changed and most:
            keys = self._changed.popleft()
            if len(keys) > most:
                self._changed.appendleft(keys[most:])
            parts.append(keys[:most])
            most, self.backlog = most - len(parts[-1]), self.backlog - len(parts[-1])
        has_gap, self._has_gap = self._has_gap, False
        return np.concatenate(parts), has_gap
