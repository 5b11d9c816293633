"""What is wrong with the disk, and what it has written of late. Any thread may call, and none does I/O here."""

import errno
import itertools
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from kvpool.protocol import deadlines
from kvpool_common.api.status import Unwritten

RECENT_SECONDS = 300

_STUCK_SECONDS = 5
_ERROR_SECONDS = 30
_BUCKET_SECONDS = 10
_TOLERATED_LOSS = 0.2  # of the blocks that were due, as after a burst


class Trouble(Enum):
    """The status shows them in this order."""

    STUCK = f"is stuck: it has not answered for over {_STUCK_SECONDS} s. Check the device, or the server behind it."
    UNWRITABLE = (
        "is not writable ({}). Name a folder that the sidecar's user can write; in a pod, an fsGroup mostly does that."
    )
    FULL = "is full, so the sidecar has less than its size. Free some of it, or lower spec.disk.size (--disk-size)."
    UNREADABLE = "fails to read ({}). Check the device."
    SLOW = "is too slow: a read has missed its deadline. Use a faster volume, or one that fewer share."
    BEHIND = "is too slow: memory drops blocks before they are written. Use a faster volume, or raise spec.size."
    CUT_SHORT = "had a file cut short or removed, whose blocks are lost. Let nothing else change the folder."
    DAMAGED = (
        "had damaged blocks, which count as misses. A kill in mid-write leaves a few; if more come, check the device."
    )
    NO_MEMORY = (
        "is used only in part, since the sidecar's memory limit leaves room for an index of {} blocks. Raise "
        "spec.sidecar.resources.limits.memory."
    )
    TOO_SMALL = "cannot hold a block of {} bytes. Raise spec.disk.size (--disk-size); a block must be under 2Gi."
    NO_DIRECTORY = "has blocks of earlier pods, which wait until the metaserver says whether they were reset. Check it."


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Health:
    UNTIL_NEXT_TRY = 10  # seconds for which a trouble is shown that the upkeep would meet again

    def __init__(self, folder: str) -> None:
        self.written = self.written_bytes = self.damaged = 0
        self.unwritten: Counter[Unwritten] = Counter()
        self._folder, self._lock = folder, threading.Lock()
        self._troubles: dict[Trouble, tuple[str, float]] = {}  # each with its text, and until when it is shown
        self._running: dict[int, float] = {}  # when each call to the disk began, oldest first
        self._numbers = itertools.count()
        self._buckets: deque[tuple[float, Counter[str]]] = deque()
        self._started, self._avoided_until = time.monotonic(), 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For calls that a healthy disk ends well within a second."""
        with self._lock:
            self._running[number := next(self._numbers)] = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                del self._running[number]

    @property
    def is_stuck(self) -> bool:
        with self._lock:
            return any(time.monotonic() - began > _STUCK_SECONDS for began in self._running.values())

    @property
    def is_avoided(self) -> bool:
        return time.monotonic() < self._avoided_until or self.is_stuck

    def note_late_read(self) -> None:
        self._avoided_until = time.monotonic() + deadlines.AVOID_PEER
        self.note(Trouble.SLOW)

    def note(self, trouble: Trouble, detail: object = "", *, seconds: float = RECENT_SECONDS) -> None:
        text, now = self._text(trouble, detail), time.monotonic()
        with self._lock:
            is_news = self._troubles.get(trouble, ("", 0.0))[1] < now
            self._troubles[trouble] = text, now + seconds
        if is_news:
            logging.warning("%s", text)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.note_write_error(error)

    def note_write_error(self, error: OSError) -> None:
        self.note(
            Trouble.FULL if is_full(error) else Trouble.UNWRITABLE, error.strerror or error, seconds=_ERROR_SECONDS
        )

    def clear(self, *troubles: Trouble) -> None:
        with self._lock:
            for trouble in troubles:
                self._troubles.pop(trouble, None)

    def note_damaged(self, blocks: int) -> None:
        with self._lock:
            self.damaged += blocks
        self.note(Trouble.DAMAGED)

    def note_written(self, blocks: int, size: int) -> None:
        with self._lock:
            self.written, self.written_bytes = self.written + blocks, self.written_bytes + size
            self._bucket().update(blocks=blocks, bytes=size)

    def note_unwritten(self, cause: Unwritten, blocks: int) -> None:
        if blocks:
            with self._lock:
                self.unwritten[cause] += blocks
                self._bucket()[cause] += blocks

    @property
    def recent_write_rate(self) -> float:
        return self._recent()["bytes"] / min(RECENT_SECONDS, max(_BUCKET_SECONDS, time.monotonic() - self._started))

    @property
    def held_back(self) -> int:
        """Blocks, of late."""
        return self._recent()[Unwritten.WRITE_RATE]

    def describe(self) -> str | None:
        recent, now = self._recent(), time.monotonic()
        with self._lock:
            texts = {trouble: text for trouble, (text, until) in self._troubles.items() if now < until}
        if self.is_stuck:
            texts[Trouble.STUCK] = self._text(Trouble.STUCK)
        if recent[Unwritten.TOO_SLOW] > _TOLERATED_LOSS * (recent["blocks"] + recent[Unwritten.TOO_SLOW]):
            texts[Trouble.BEHIND] = self._text(Trouble.BEHIND)
        return " ".join(texts[trouble] for trouble in Trouble if trouble in texts) or None

    def describe_holding_back(self) -> str | None:
        if not self.held_back:
            return None
        return (
            "The disk has used up its write rate, so blocks leave memory unwritten. Raise spec.disk.writeRate "
            "(--disk-write-rate) if the drive can take the wear."
        )

    def _text(self, trouble: Trouble, detail: object = "") -> str:
        return f"The disk at {self._folder} {trouble.value.format(detail)}"

    def _bucket(self) -> Counter[str]:
        now = time.monotonic()
        if not self._buckets or now - self._buckets[-1][0] >= _BUCKET_SECONDS:
            self._buckets.append((now, Counter()))
        while now - self._buckets[0][0] > RECENT_SECONDS:
            self._buckets.popleft()
        return self._buckets[-1][1]

    def _recent(self) -> Counter[str]:
        with self._lock:
            self._bucket()
            return sum((counts for _, counts in self._buckets), Counter())
