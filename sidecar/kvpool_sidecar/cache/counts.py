"""A pool's running totals, in blocks. They outlive a pool that is carved again."""

from collections import Counter
from dataclasses import dataclass, field

from kvpool_sidecar.cache.changes import DemotionCause, Removed, SlotChange, Stored, TakenOver


@dataclass(slots=True)
class BlockCounts:
    saved: int = 0
    dropped_saves: int = 0
    fetched: int = 0
    taken_over: int = 0
    local_hits: int = 0
    peer_hits: int = 0
    disk_hits: int = 0  # of both those kinds
    promoted: int = 0
    checkpoints_admitted: int = 0
    checkpoints_withdrawn: int = 0
    checkpoint_hits: int = 0
    evicted: Counter[int] = field(default_factory=Counter)  # by class
    demoted: Counter[DemotionCause] = field(default_factory=Counter)

    def add(self, change: SlotChange) -> None:
        if isinstance(change, Stored):
            if change.fetched:
                self.fetched += change.written
            else:
                self.saved += change.written
        elif isinstance(change, TakenOver):
            self.taken_over += change.written
        elif isinstance(change, Removed):
            if change.evicted_from is not None:
                self.evicted[change.evicted_from] += len(change.slots)
        elif change.demoted_by is None:
            self.promoted += len(change.slots)
        else:
            self.demoted[change.demoted_by] += len(change.slots)
