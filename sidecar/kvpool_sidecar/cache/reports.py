"""Turn a pool's changes into numbered reports for the directory, and apply the directory's answers.

Insertions are remembered as slots and read when a report is made, so many calls merge into one report. Removals are
sent ahead of insertions, and a key that left and came back is in both. One queue serves one stream, whose directory
knows nothing of the pool at first, so the reports also list all that the pool has.

An answer arrives late. So each slot remembers the report that last named it, and an answer to an earlier report leaves
that slot alone.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.key_table import reserve_zeros
from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool.protocol.layout import SlotIds
from kvpool_common.api.reports import Hint, OwnerCounts, Report
from kvpool_sidecar.cache.backlog import Backlog
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.changes import Change, DemotionCause, Removed, Stored, TakenOver
from kvpool_sidecar.cache.slots import NO_SLOTS, RETAINED

REPORT_KEYS = 4096
MAX_BACKLOG = 1 << 20

# Larger than any report's number, so that a hint about an unsent change is stale.
_UNSENT_SAVE = 2**32 - 1
_UNSENT_FETCH = 2**32 - 2
_UNSENT_TAKE_OVER = 2**32 - 3  # of a retained block; a reclaimable one is reported as a fetch


class ReportQueue:
    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._slots = pool, pool.slots
        self._removed, self._inserted = Backlog(NO_KEYS), Backlog(NO_SLOTS)
        self._reported_in: NDArray[np.uint32] = reserve_zeros(pool.slots.capacity, np.uint32)
        self._number = 0
        self._listed = 0  # the slots below this one have been listed
        self.overflowed = False  # changes were lost, so the stream must start again

    @property
    def pending(self) -> bool:
        return bool(self._removed or self._inserted) or self._listed < self._slots.capacity

    def follow(self, changes: Iterable[Change]) -> None:
        """Pass every change of the pool here, before any other call. The directory is not told of moves."""
        for change in changes:
            if self.overflowed:
                return
            if isinstance(change, Stored):
                self._reported_in[change.slots] = _UNSENT_FETCH if change.fetched else _UNSENT_SAVE
                self._inserted.append(change.slots)
            elif isinstance(change, TakenOver):
                self._reported_in[change.slots] = np.where(change.retained, _UNSENT_TAKE_OVER, _UNSENT_FETCH)
                self._inserted.append(change.slots)
            elif isinstance(change, Removed):
                self._reported_in[change.slots] = 0
                self._removed.append(change.keys)
            if len(self._removed) + len(self._inserted) > MAX_BACKLOG:
                self._overflow()

    def apply_owner_counts(self, report: Report, counts: OwnerCounts) -> None:
        if len(counts) != len(report.saved):
            raise ValueError(f"{len(counts)} owner counts came for {len(report.saved)} saved blocks")
        spares = self._pool.policy.spares_by_owner_count(report.saved, counts, self._pool.owner_threshold)
        if len(spares):
            self._pool.demote(self._unchanged(spares, report.number), DemotionCause.OWNER_COUNT)

    def apply_hint(self, hint: Hint) -> None:
        if not self._pool.policy.sends_hints:
            return
        slots = self._unchanged(hint.keys, hint.seen)
        if hint.promote:
            self._pool.promote(slots)
        else:
            self._pool.demote(slots, DemotionCause.NEW_KEEPER)

    def take(self) -> Report:
        """Return the next report, which may be empty."""
        self._number += 1
        if self._number >= _UNSENT_TAKE_OVER:
            self._overflow()
        removed = self._removed.take(REPORT_KEYS)
        if self._removed:
            return Report(self._number, removed)
        saved, spare, taken_over = self._take_insertions()
        retained = NO_SLOTS
        if self._listed < self._slots.capacity:
            listed = self._slots.ready(self._listed, self._listed + REPORT_KEYS)
            self._listed += REPORT_KEYS
            # Leave out the insertions. One that waits for a later report would ignore the answer to this one, and get
            # no second answer. One in this report would get two answers, which may disagree.
            listed = listed[self._reported_in.take(listed) < self._number]
            is_retained = self._slots.states.take(listed) == RETAINED
            retained, spare = listed[is_retained], np.concatenate([spare, listed[~is_retained]])
        keys, inserted = self._slots.keys, (saved, spare, retained, taken_over)
        return Report(self._number, removed, *(keys.take(slots, 0) if len(slots) else NO_KEYS for slots in inserted))

    def _unchanged(self, keys: Keys, number: int) -> SlotIds:
        """Return the slots of those keys that have not changed since the report of that number."""
        slots = self._slots.find(keys)
        slots = slots[slots >= 0]
        return slots[self._reported_in.take(slots) <= number]

    def _take_insertions(self) -> tuple[SlotIds, SlotIds, SlotIds]:
        """Return the slots that were saved, those that were fetched, and those that were taken over."""
        merged = self._inserted.batches > 1
        slots = self._inserted.take(REPORT_KEYS)
        if not len(slots):
            return NO_SLOTS, NO_SLOTS, NO_SLOTS
        if merged:  # np.unique takes several times as long
            slots = np.sort(slots)
            slots = slots[np.append(slots[:-1] != slots[1:], True)]
        marks = self._reported_in.take(slots)
        self._reported_in[slots[marks >= _UNSENT_TAKE_OVER]] = self._number
        return slots[marks == _UNSENT_SAVE], slots[marks == _UNSENT_FETCH], slots[marks == _UNSENT_TAKE_OVER]

    def _overflow(self) -> None:
        self.overflowed = True
        self._removed.clear()
        self._inserted.clear()
        self._listed = self._slots.capacity
