"""The changes that the directory has not heard of yet. No I/O and no clock.

Insertions are remembered as slots and read when a report is made, so many calls merge into one report. Removals are
sent ahead of insertions, and a key that left and came back is in both. A new stream also lists all that the pool has.
"""

from collections import deque
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.key_table import reserve_zeros
from kvpool.protocol.keys import NO_KEYS, Indices, Keys, Mask
from kvpool_common.api.reports import Report
from kvpool_sidecar.cache.slots import NO_SLOTS, RETAINED, Slots

Scalar = TypeVar("Scalar", bound=np.generic)

REPORT_KEYS = 4096
MAX_BACKLOG = 1 << 20

# Larger than any report's number, so that a hint about an unsent change is stale.
_UNSENT_SAVE = 2**32 - 1
_UNSENT_FETCH = 2**32 - 2


class ChangeQueue:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._removed: deque[Keys] = deque()
        self._inserted: deque[Indices] = deque()
        self._reported_in: NDArray[np.uint32] = reserve_zeros(slots.capacity, np.uint32)
        self._number = 0
        self.close()

    @property
    def pending(self) -> bool:
        return bool(self._removed or self._inserted) or self._listed < self._slots.capacity

    def open(self) -> None:
        """Start a stream, to a directory that knows nothing of this pool."""
        self.close()
        self._reported_in = reserve_zeros(self._slots.capacity, np.uint32)
        self._number = self._listed = 0
        self.is_open = True

    def close(self) -> None:
        """Stop recording. The changes also does so by itself when it overflows: the stream must then start again."""
        self.is_open = False
        self._removed.clear()
        self._inserted.clear()
        self._backlog = 0
        self._listed = self._slots.capacity

    def note_insertion(self, slots: Indices, *, saved: bool) -> None:
        if self.is_open and len(slots):
            self._reported_in[slots] = _UNSENT_SAVE if saved else _UNSENT_FETCH
            self._inserted.append(slots)
            self._grow(len(slots))

    def note_removal(self, slots: Indices) -> None:
        if self.is_open and len(slots):
            self._reported_in[slots] = 0
            self._removed.append(self._slots.keys.take(slots, 0))
            self._grow(len(slots))

    def unchanged_since(self, slots: Indices, number: int) -> Mask:
        return self._reported_in.take(slots) <= number

    def take(self) -> Report:
        """Return the next report, which may be empty."""
        self._number += 1
        if self._number >= _UNSENT_FETCH:
            self.close()
        removed = self._take_from(self._removed, NO_KEYS)
        if self._removed:
            return Report(self._number, removed)
        saved, spare = self._take_insertions()
        retained = NO_SLOTS
        if self._listed < self._slots.capacity:
            listed = self._slots.ready(self._listed, self._listed + REPORT_KEYS)
            self._listed += REPORT_KEYS
            is_retained = self._slots.states.take(listed) == RETAINED
            retained, spare = listed[is_retained], np.concatenate([spare, listed[~is_retained]])
        keys = self._slots.keys
        return Report(
            self._number, removed, *(keys.take(s, 0) if len(s) else NO_KEYS for s in (saved, spare, retained))
        )

    def _take_insertions(self) -> tuple[Indices, Indices]:
        merged = len(self._inserted) > 1
        slots = self._take_from(self._inserted, NO_SLOTS)
        if not len(slots):
            return NO_SLOTS, NO_SLOTS
        if merged:  # np.unique takes several times as long
            slots = np.sort(slots)
            slots = slots[np.append(slots[:-1] != slots[1:], True)]
        marks = self._reported_in.take(slots)
        self._reported_in[slots[marks >= _UNSENT_FETCH]] = self._number
        return slots[marks == _UNSENT_SAVE], slots[marks == _UNSENT_FETCH]

    def _take_from(self, batches: deque[NDArray[Scalar]], nothing: NDArray[Scalar]) -> NDArray[Scalar]:
        taken, room = [], REPORT_KEYS
        while batches and room:
            batch = batches.popleft()
            if len(batch) > room:
                batches.appendleft(batch[room:])
            taken.append(batch[:room])
            room -= len(taken[-1])
        self._backlog -= REPORT_KEYS - room
        return np.concatenate(taken) if len(taken) > 1 else taken[0] if taken else nothing

    def _grow(self, count: int) -> None:
        self._backlog += count
        if self._backlog > MAX_BACKLOG:
            self.close()
