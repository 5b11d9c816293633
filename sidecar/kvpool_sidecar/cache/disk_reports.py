"""Turn the changes of a pod's disk into reports for the directory.

A report says where each key that has changed stands now, so the order of the changes does not matter. One queue serves
one stream, whose directory knows nothing of the disk at first, so the reports also list all that it has.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from kvpool.protocol.keys import NO_KEYS, distinct
from kvpool_common.api.reports import DiskReport
from kvpool_sidecar.cache.backlog import Backlog
from kvpool_sidecar.cache.disk_index import DiskChange, DiskIndex
from kvpool_sidecar.cache.reports import MAX_BACKLOG

DISK_REPORT_KEYS = 1 << 14


class DiskReportQueue:
    def __init__(self, index: DiskIndex) -> None:
        self._changed = Backlog(NO_KEYS)
        self._unlisted = deque([range(index.end)] if index.blocks else [])
        self.overflowed = False  # changes were lost, so the stream must start again

    @property
    def pending(self) -> bool:
        return bool(self._changed or self._unlisted)

    def follow(self, changes: Iterable[DiskChange]) -> None:
        for change in changes:
            if isinstance(change, range):
                self._unlisted.append(change)
            elif len(self._changed) + len(change) > MAX_BACKLOG:
                self.overflowed = True
            else:
                self._changed.append(change)

    def take(self, index: DiskIndex) -> DiskReport:
        parts = [self._changed.take(DISK_REPORT_KEYS)]
        if self._unlisted and (room := DISK_REPORT_KEYS - len(parts[0])):
            rows = self._unlisted.popleft()
            if len(rows) > room:
                self._unlisted.appendleft(rows[room:])
            parts.append(index.keys.take(index.ready(rows[:room]), 0))
        keys = distinct(np.concatenate(parts))
        here = index.find(keys) >= 0
        return DiskReport(removed=keys[~here], added=keys[here])
