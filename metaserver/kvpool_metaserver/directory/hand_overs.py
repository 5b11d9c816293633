"""Keep the results of hand-overs, since the sidecars that report them are gone a moment later.

The caller passes the time. A hand-over counts once: when it finishes, or when its sidecar has been silent for so long
that it never will. The end of a stream is no proof of that, since a sidecar may join again.
"""

from collections import Counter, deque
from typing import NamedTuple

from kvpool_common.api.hand_over import HandOver, Loss

KEPT = 256
SILENT_SECONDS = 5.0
RECENT_SECONDS = 3600.0


class HandOverSummary(NamedTuple):
    latest: list[HandOver]  # oldest first
    blocks: dict[str, int]  # by outcome, since the start
    bytes: dict[str, int]
    grace_seconds_needed: int  # the most that a recent one needed


class HandOvers:
    def __init__(self) -> None:
        self._blocks, self._bytes = Counter(handed_over=0, lost=0), Counter(handed_over=0, lost=0)
        self._running: dict[str, tuple[HandOver, float]] = {}
        self._ended: deque[tuple[HandOver, float]] = deque(maxlen=KEPT)

    def summary(self, now: float) -> HandOverSummary:
        needs = [record.grace_seconds_needed or 0 for record, at in self._ended if now - at < RECENT_SECONDS]
        records = [record for record, _ in self._ended]
        return HandOverSummary(records, dict(self._blocks), dict(self._bytes), max(needs, default=0))

    def hear(self, record: HandOver, *, now: float) -> None:
        if record.finished:
            self._end(record, now)
        else:
            self._running[record.id] = record, now

    def expire(self, now: float) -> None:
        for record, heard_at in list(self._running.values()):
            if now - heard_at > SILENT_SECONDS:
                cause = Loss.INTERRUPTED if record.lost and record.cause in ("", Loss.NO_TIME) else record.cause
                self._end(record.model_copy(update={"finished": True, "cause": cause}), now)

    def _end(self, record: HandOver, now: float) -> None:
        self._running.pop(record.id, None)
        if record.had_blocks and all(record.id != earlier.id for earlier, _ in self._ended):
            self._ended.append((record, now))
            for outcome, blocks in (("handed_over", record.handed_over), ("lost", record.lost)):
                self._blocks[outcome] += blocks
                self._bytes[outcome] += blocks * record.block_bytes
