"""Least-recently-used order over slots, kept as a log.

A block moves by being appended with a new stamp. Its older entries stay behind, dead, since an entry is live only
while its slot still has that stamp. Appends sweep a few old entries each, so the log stays near the live count and
no call takes long. A block that is handed over keeps its age, and so is inserted.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Mask
from kvpool.protocol.layout import SlotIds

_CHUNK = 1024
_LOOK_AHEAD = 128  # entries that a pop examines at first, beyond those that it needs
_SLACK = 1.25
_SWEPT_PER_APPENDED = 4

Stamps = NDArray[np.int64]
_Chunk = tuple[NDArray[np.signedinteger], Stamps]


class RecencyQueue:
    """The log is `_swept`, then `_unswept`, then `_recent`, oldest first."""

    def __init__(self, stamps: Stamps) -> None:
        self._stamps = stamps
        self._swept: deque[_Chunk] = deque()
        self._unswept: deque[_Chunk] = deque()
        self._recent: list[_Chunk] = []
        self._recent_entries = 0
        self.entries = 0

    def append(self, slots: SlotIds, stamps: Stamps, *, live: int) -> None:
        """`live` is about how many blocks this queue has."""
        self._stamps[slots] = stamps
        self._recent.append((slots, stamps))
        self._recent_entries += len(slots)
        self.entries += len(slots)
        if self._recent_entries >= _CHUNK:
            budget = self._recent_entries * _SWEPT_PER_APPENDED
            self._seal()
            while budget > 0 and self.entries > live * _SLACK + 2 * _CHUNK:
                budget -= self._sweep()

    def pop(self, count: int) -> SlotIds:
        """Take the `count` oldest blocks off the queue, or all if there are fewer."""
        taken, window = [], count + _LOOK_AHEAD
        while count and self.entries:
            if not self._swept and not self._unswept:
                self._seal()
            chunks = self._swept or self._unswept
            slots, stamps = chunks.popleft()
            used, window = min(len(slots), window), 2 * _CHUNK  # past many dead entries, small steps would be slow
            live = (self._stamps.take(slots[:used]) == stamps[:used]).nonzero()[0]
            if len(live) > count:
                live, used = live[:count], int(live[count])
            if used < len(slots):
                chunks.appendleft((slots[used:], stamps[used:]))
            taken.append(slots[live])
            count -= len(live)
            self.entries -= used
        return np.concatenate(taken, dtype=np.intp) if taken else np.empty(0, np.intp)

    def oldest(self, count: int, *, where: Callable[[SlotIds], Mask] | None = None) -> SlotIds:
        """Return up to `count` of the oldest blocks for which `where` holds, and leave them on the queue."""
        self._drop_dead_front()
        found = [np.empty(0, np.intp)]
        for slots, stamps in itertools.chain(self._swept, self._unswept, self._recent):
            if not count:
                break
            live = slots[self._stamps.take(slots) == stamps].astype(np.intp)
            found.append((live[where(live)] if where else live)[:count])
            count -= len(found[-1])
        return np.concatenate(found)

    def insert(self, slots: SlotIds, stamps: Stamps, *, mine: Mask) -> None:
        """Give the blocks that are `mine` their places by `stamps`, which lie in the past.

        A slot may get a stamp that it has had before, which would bring its dead entry to life. So call this on every
        queue, to drop such entries, and only then write the stamps to the table.
        """
        if self._recent:
            self._seal()
        log = [chunk for chunk in (*self._swept, *self._unswept) if len(chunk[0])]
        start = bisect.bisect_left(log, stamps.min(), key=lambda chunk: chunk[1][-1])
        stop = bisect.bisect_right(log, stamps.max(), key=lambda chunk: chunk[1][0])
        merged = [(slots[mine], stamps[mine])]
        for old_slots, old_stamps in log[start:stop]:
            live = self._stamps.take(old_slots) == old_stamps
            merged.append((old_slots[live], old_stamps[live]))
        all_slots, all_stamps = _joined(merged)
        order = all_stamps.argsort(kind="stable")
        self.entries += len(order) - sum(len(chunk[0]) for chunk in log[start:stop])
        log[start:stop] = _pieces(all_slots[order], all_stamps[order])
        self._swept, self._unswept = deque(), deque(log)

    def _drop_dead_front(self) -> None:
        """Blocks that `oldest` has named are mostly evicted next, and every later call would walk past them."""
        while chunks := self._swept or self._unswept:
            slots, stamps = chunks[0]
            if (self._stamps.take(slots) == stamps).any():
                return
            self.entries -= len(chunks.popleft()[0])

    def _seal(self) -> None:
        self._unswept.extend(_pieces(*_joined(self._recent)))
        self._recent, self._recent_entries = [], 0

    def _sweep(self) -> int:
        if not self._unswept:
            self._swept, self._unswept = self._unswept, self._swept
        slots, stamps = self._unswept.popleft()
        live = self._stamps.take(slots) == stamps
        chunk: _Chunk = slots[live], stamps[live]
        self.entries -= len(slots) - len(chunk[0])
        if self._swept and len(self._swept[-1][0]) + len(chunk[0]) <= _CHUNK:
            chunk = _joined([self._swept.pop(), chunk])
        self._swept.append(chunk)
        return len(slots) + 1


def _pieces(slots: NDArray[np.signedinteger], stamps: Stamps) -> list[_Chunk]:
    """They are copies, so that no piece keeps a large array alive."""
    pieces = (slice(start, start + 2 * _CHUNK) for start in range(0, len(slots), 2 * _CHUNK))
    return [(slots[piece].copy(), stamps[piece].copy()) for piece in pieces]


def _joined(chunks: list[_Chunk]) -> _Chunk:
    slots, stamps = zip(*chunks, strict=True)
    return np.concatenate(slots, dtype=np.int32), np.concatenate(stamps)
