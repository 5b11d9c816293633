"""This pod's segments and their index, as the daemon's threads share them. Nothing under its lock does I/O.

The rows of all segments lie in one range, each segment starting at a page of its table. Only the worker's thread adds
and drops segments, and writes. The lock may be held while the pool's is taken, and never the other way round.

Invariant: from the moment of a reset, nothing is found here until the worker has dropped all that came before it.
"""

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.keys import Indices, Keys, Mask, leading
from kvpool_common.api.reports import DiskReport
from kvpool_sidecar.cache.disk_index import DiskIndex
from kvpool_sidecar.cache.disk_journal import DiskJournal
from kvpool_sidecar.cache.disk_reports import DiskReportQueue
from kvpool_sidecar.cache.recency import Stamps
from kvpool_sidecar.disk.format import PAGE_ROWS, RECORD, SEGMENTS, pages_for
from kvpool_sidecar.disk.segment import Segment
from kvpool_sidecar.local_pool import LocalPool, ReportsLost

_STEP = 1 << 14  # rows under one hold of the lock
_SAVED, _USED, _CHANGED = range(3)  # a page of a table: as on the disk, with later times, or with other blocks


class Chunk(NamedTuple):
    """Some blocks of one segment, by rising row."""

    segment: Segment
    rows: Rows  # within the segment
    positions: Indices  # among those that were asked for


class UnsavedTable(NamedTuple):
    segment: Segment
    pages: dict[int, bytes]
    used_at: int


class DiskStore:
    """A sidecar with no disk has one too, which stays empty."""

    def __init__(self, pool: LocalPool) -> None:
        self.pool_id: int | None = None  # of the carving that it serves
        self.reset_at = pool.reset_at  # the pool's reset that it has followed last
        self.earlier_reset_at = 0  # that the volume has told of
        self._pool, self._lock = pool, threading.Lock()
        self._index, self._pages = DiskIndex(0), np.zeros(0, np.uint8)
        self._placed: list[tuple[range, Segment]] = []  # by their first row
        self._reports: DiskReportQueue | None = None
        self._journals: set[DiskJournal] = set()

    @property
    def is_current(self) -> bool:
        header = self._pool.header
        return header is not None and (header.pool_id, self._pool.reset_at) == (self.pool_id, self.reset_at)

    @property
    def blocks(self) -> int:
        return self._index.blocks if self.is_current else 0

    @property
    def rows(self) -> int:
        return self._index.capacity

    @property
    def free_rows(self) -> int:
        return self._index.free_count

    @property
    def keeps_for(self) -> float:
        return self._index.keeps_for(self._pool.now())

    @property
    def segments(self) -> list[Segment]:
        return [segment for _, segment in list(self._placed)]

    # Finding blocks.

    def has(self, keys: Keys) -> Mask:
        with self._changing() as index:
            return index.find(keys) >= 0 if self.is_current else np.zeros(len(keys), bool)

    def refresh(self, keys: Keys, used_at: Stamps | None = None) -> Rows:
        """Return each key's row, or -1. By default the keys are a chain that was just used, whose head goes last."""
        with self._changing() as index:
            if not self.is_current:
                return np.full(len(keys), -1)
            rows = index.use(keys, now=self._pool.now()) if used_at is None else index.refresh(keys, used_at)
            pages = rows[rows >= 0] // PAGE_ROWS
            self._pages[pages] = np.maximum(self._pages[pages], _USED)
            return rows

    def use_leading(self, keys: Keys) -> Rows:
        rows = self.refresh(keys)
        return rows[: leading(rows >= 0)]

    def chunks(self, rows: Rows, most: int) -> list[Chunk]:
        """Rows whose segment has been dropped meanwhile are left out."""
        order = rows.argsort()
        rows, found = rows[order], []
        for span, segment in list(self._placed):
            if len(rows) and span.start <= rows[-1] and rows[0] < span.stop:
                first, stop = rows.searchsorted([span.start, span.stop]).tolist()
                parts = (slice(start, min(stop, start + most)) for start in range(first, stop, most))
                found += [Chunk(segment, rows[part] - span.start, order[part]) for part in parts]
        return found

    def discard(self, keys: Keys, rows: Rows) -> int:
        """These rows did not have their keys' blocks. Return how many were still meant to."""
        with self._changing() as index:
            rows = rows[index.find(keys) == rows]
            index.remove(rows)
            self._pages[rows // PAGE_ROWS] = _CHANGED
            return len(rows)

    # For the worker.

    def open(self, pool_id: int | None, *, capacity: int) -> None:
        assert not self._placed, "the segments of the earlier carving are dropped"
        pages = 2 * pages_for(capacity) + 16 * SEGMENTS  # with room for the gaps. What is not used takes no memory.
        with self._lock:
            self._index, self._pages = DiskIndex(pages * PAGE_ROWS), np.zeros(pages, np.uint8)
            self.pool_id = pool_id

    def add(self, segment: Segment, records: NDArray[np.void]) -> bool:
        """Return False if the index has no room for its rows."""
        starts = [0, *(pages_for(span.stop) * PAGE_ROWS for span, _ in self._placed)]
        stops = [*(span.start for span, _ in self._placed), len(self._index.stamps)]
        start = next((start for start, stop in zip(starts, stops, strict=True) if stop - start >= len(records)), None)
        if start is None:
            return False
        bisect.insort(self._placed, (range(start, start + len(records)), segment), key=lambda each: each[0].start)
        for first in range(0, len(records), _STEP):
            part = records[first : first + _STEP]
            with self._changing() as index:
                index.add_rows(start + first, part["key"].copy(), part["used_at"].copy())
        return True

    def drop(self, segment: Segment) -> None:
        span = self._span_of(segment)
        for first in range(0, len(span), _STEP):
            with self._changing() as index:
                index.drop_rows(span[first : first + _STEP])
        self._placed.remove((span, segment))
        self._pages[span.start // PAGE_ROWS : pages_for(span.stop)] = _SAVED

    def drop_unused_since(self, segment: Segment, time: int) -> None:
        with self._changing() as index:
            rows = index.ready(self._span_of(segment))
            index.remove(rows[index.stamps.take(rows) <= time])

    def begin_writes(self, keys: Keys) -> Rows:
        with self._changing() as index:
            return index.begin_writes(keys)

    def end_writes(self, rows: Rows, written: Mask, used_at: Stamps) -> None:
        with self._changing() as index:
            index.end_writes(rows, written, used_at)
            self._pages[rows // PAGE_ROWS] = _CHANGED

    def note_claimed(self, keys: Keys) -> None:
        with self._changing() as index:
            index.note_claimed(keys)

    def unsaved_tables(self, *, with_times: bool) -> Iterator[UnsavedTable]:
        """They count as saved once they are yielded. Times only order evictions, so they can wait."""
        least = _USED if with_times else _CHANGED
        with self._changing():
            placed = list(self._placed) if self._pages.max(initial=_SAVED) >= least else []
        for span, segment in placed:
            first_page = span.start // PAGE_ROWS
            with self._lock:
                numbers = np.flatnonzero(self._pages[first_page : pages_for(span.stop)] >= least)
                self._pages[first_page + numbers] = _SAVED
                pages = {n: self._records(span[n * PAGE_ROWS : (n + 1) * PAGE_ROWS]) for n in numbers.tolist()}
            if pages:
                stamps = self._index.stamps[span.start : span.stop]
                stamps = stamps[stamps > 0]
                yield UnsavedTable(segment, pages, int(stamps.mean()) if len(stamps) else 0)

    def note_unsaved(self, table: UnsavedTable) -> None:
        """Its write has failed."""
        with self._lock:
            self._pages[self._span_of(table.segment).start // PAGE_ROWS + np.array(list(table.pages))] = _CHANGED

    # For the directory's reporter.

    def start_reports(self) -> None:
        with self._lock:
            self._reports = DiskReportQueue(self._index)

    def stop_reports(self) -> None:
        with self._lock:
            self._reports = None

    def take_report(self) -> tuple[DiskReport | None, bool]:
        """Return the next report, if there is anything to say, and whether there is more."""
        with self._changing() as index:
            if self._reports is None or self._reports.overflowed:
                raise ReportsLost
            return self._reports.take(index) if self._reports.pending else None, self._reports.pending

    # For an engine that tells routers of the disk.

    @contextmanager
    def following(self, journal: DiskJournal) -> Iterator[None]:
        with self._lock:
            self._journals.add(journal)
        yield
        with self._lock:
            self._journals.remove(journal)

    def take_from(self, journal: DiskJournal, most: int) -> tuple[Keys, bool]:
        with self._lock:
            return journal.take(most)

    @contextmanager
    def _changing(self) -> Iterator[DiskIndex]:
        with self._lock:
            for keys in self._pool.take_withdrawn():
                self._pages[self._index.withdraw(keys) // PAGE_ROWS] = _CHANGED
            yield self._index
            if (changes := self._index.take_changes()) and self._reports:
                self._reports.follow(changes)
                self._pool.changed.set()
            for journal in self._journals:
                journal.follow(changes)

    def _span_of(self, segment: Segment) -> range:
        return next(span for span, each in self._placed if each is segment)

    def _records(self, rows: range) -> bytes:
        records, part = np.empty(len(rows), RECORD), slice(rows.start, rows.stop)
        records["key"], records["used_at"] = self._index.keys[part], self._index.stamps[part].clip(0)
        return records.tobytes()
