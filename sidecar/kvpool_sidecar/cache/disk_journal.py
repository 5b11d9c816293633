"""Remember which keys have come to a pod's disk or left it, until an engine asks. No I/O and no clock.

An engine follows only the blocks that it has used, which may be few of the disk's. So the journal lists neither what
was there before it, nor what arrives in bulk. It says that it has a gap, and the engine asks about its blocks again.
"""

from collections.abc import Iterable

from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool_sidecar.cache.backlog import Backlog
from kvpool_sidecar.cache.disk_index import DiskChange

_MOST_KEYS = 1 << 16


class DiskJournal:
    def __init__(self) -> None:
        self._changed, self._has_gap = Backlog(NO_KEYS), True

    @property
    def backlog(self) -> int:
        """In keys."""
        return len(self._changed)

    def follow(self, changes: Iterable[DiskChange]) -> None:
        for change in changes:
            if isinstance(change, range) or self.backlog + len(change) > _MOST_KEYS:
                self._changed.clear()
                self._has_gap = True
            else:
                self._changed.append(change)

    def take(self, most: int) -> tuple[Keys, bool]:
        """Return the next keys, and whether any were left out since the last call."""
        has_gap, self._has_gap = self._has_gap, False
        return self._changed.take(most), has_gap
