"""Look after this pod's files in the folder: adopt, create, save and release them. For the worker's thread.

A reset removes this pod's files, and leaves its time in the folder. A segment of another pod is adopted as of the
latest reset that the folder or the directory knows of, since its blocks had no pod to be reset with.

Invariant: the segments in the store take no more than the disk's size.
"""

import errno
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.layout import PAGE_BYTES, Header
from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_sidecar.disk import adoption
from kvpool_sidecar.disk.allowance import Allowance
from kvpool_sidecar.disk.folder import Folder
from kvpool_sidecar.disk.format import MAX_BLOCK_BYTES, RECORD, Damaged, Geometry, State, rows_in, usual_segment
from kvpool_sidecar.disk.health import Health, Trouble, is_full
from kvpool_sidecar.disk.segment import LockedFile, Segment
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.settings import DiskSettings

ORPHAN_DAYS = 7  # after which one that no pod has taken is removed

_TIGHT_SHARE = 0.2  # of a volume. With less free, other fingerprints' orphans go. The kubelet evicts pods at 0.15.
_SETTLING_SECONDS = 3600
_KEPT_FREE_BYTES = 1 << 20
_LEAST_SHARE_OF_A_SEGMENT = 8


class Context(NamedTuple):
    """What outlasts a tenancy. `others_reset_at` may wait a moment, and is None if the directory does not say."""

    pool: LocalPool
    store: DiskStore
    health: Health
    allowance: Allowance
    others_reset_at: Callable[[], int | None]


class Tenancy:
    """For one token and one carving. `room` is what this pod can use of the size that was set."""

    def __init__(
        self, context: Context, folder: Folder, header: Header, labels: list[str], *, settings: DiskSettings, room: int
    ) -> None:
        self.folder, self.header = folder, header
        self.labels = labels  # of the engines that have attached, the latest last
        self._pool, self._store, self._health, self._allowance, self._others_reset_at = context
        self._size, self._is_ephemeral = settings.size, settings.ephemeral
        self._usual = usual_segment(room, header.block_bytes)
        self._room = room if header.block_bytes <= MAX_BLOCK_BYTES else 0
        self._adopted_at: dict[Segment, int] = {}  # those that were other pods'
        self._unsynced: set[Segment] = set()
        self._unremoved: list[LockedFile] = []  # void, and kept locked so that no pod adopts them
        self._began = time.monotonic()
        self._waiting_since = math.inf  # for the directory
        self._may_grow = self._failed_to_grow = self._volume_is_full = self._has_read_resets = False
        self._store.open(header.pool_id, capacity=self.capacity)

    @property
    def capacity(self) -> int:
        return self._store.rows + rows_in(self._unused_bytes, self._usual)

    @property
    def slot_bytes(self) -> int:
        return self._usual.slot_bytes

    def keep_up(self) -> None:
        """Call this about once a second. Raises OSError."""
        self._may_grow = False
        if not self._has_read_resets:  # once, or a time that each pod passes on a little late would creep on for ever
            with self._health.watching():
                self._store.earlier_reset_at, self._has_read_resets = self._last_noted_reset(), True
        self._remove_void_files()
        self._check_files()
        if rows_in(self._unused_bytes, self._usual):
            with self._health.watching(), self.folder.turn():
                chosen = self._choose(list(self._open_orphans()))
            self._take(chosen)
        else:
            self._may_grow = True  # after a reset
        # Only a file can tell the next sidecar of the debt, and a reset leaves none.
        if self._failed_to_grow or (not self._store.rows and self._allowance.debt(self._seconds())):
            self._grow(1)

    def make_room_for(self, rows: int) -> int:
        """Return how many may be written. Only a lack of room evicts blocks, and no other failure to grow."""
        self._grow(rows)
        has_no_room = self._volume_is_full or not rows_in(self._unused_bytes, self._usual)
        return rows if has_no_room else min(rows, self._store.free_rows)

    def _grow(self, rows: int) -> None:
        """Add segments until so many rows are free, as far as there is room."""
        if self._may_grow:
            self._failed_to_grow = False
        while self._may_grow and self._store.free_rows < rows:
            wanted = min(self._usual.rows, Geometry.within(self._unused_bytes, self.header.block_bytes).rows)
            if not wanted:
                return
            try:
                with self._health.watching():
                    self._create(self._usual._replace(rows=wanted))
                self._health.clear(Trouble.FULL)
                self._volume_is_full = False
            except OSError as error:
                self._health.note_write_error(error)
                self._may_grow, self._failed_to_grow, self._volume_is_full = False, True, is_full(error)

    def hear_of_reset(self, at: int) -> None:
        """The directory may learn only now of a reset from before an adoption. Raises OSError."""
        missed = [each for each, adopted_at in self._adopted_at.items() if each.state.void_before < at <= adopted_at]
        for segment in missed:
            segment.state = segment.state._replace(void_before=at)
            self._store.drop_unused_since(segment, at)
        if missed:
            with self._health.watching():
                self.folder.note_reset(self.labels[-1], at)
                for segment in missed:
                    segment.write_state(segment.state)

    def _check_files(self) -> None:
        """What is left of a file that was cut short is adopted again. Raises OSError."""
        for segment in self._store.segments:
            with self._health.watching():
                is_whole = _size_of(segment.file.path) >= segment.size
            if not is_whole:
                self._health.note(Trouble.CUT_SHORT)
                self._give_up(segment)

    def save_tables(self, *, with_times: bool) -> None:
        """What fails is tried again the next time. Times alone are not worth writes beyond the allowance."""
        can_afford_times = not self._allowance.is_used_up(self._seconds())
        for table in self._store.unsaved_tables(with_times=with_times and can_afford_times):
            segment, pages, used_at = table
            try:
                with self._health.watching():
                    self._allowance.spend(segment.write_table(pages) + PAGE_BYTES, self._seconds())
                    segment.write_state(segment.state._replace(used_at=used_at, **self._debt()))
                self._unsynced.add(segment)
            except OSError as error:
                self._health.note_write_error(error)
                self._store.note_unsaved(table)
        while with_times and self._unsynced:  # a kill loses nothing without this, but the machine's crash would
            with self._health.reporting_errors(), self._health.watching():
                self._unsynced.pop().file.sync()

    def remove_old_orphans(self) -> None:
        """Raises OSError. A fleet that is coming back gets time to adopt its own, however long it was away."""
        is_settled = time.monotonic() - self._began > _SETTLING_SECONDS
        with self._health.watching(), self.folder.turn():
            for file in self._orphans(lambda label: is_settled or label not in self.labels):
                if time.time() - os.fstat(file.fd).st_mtime > ORPHAN_DAYS * DAY_SECONDS:
                    file.remove()

    def give_up_all(self, *, remove: bool) -> None:
        if remove:
            self._unremoved += [self._drop(segment) for segment in self._store.segments]
        for segment in self._store.segments:
            self._give_up(segment)
        self._remove_void_files()

    def end(self, *, remove: bool) -> None:
        if not remove:
            self.save_tables(with_times=True)
        self.give_up_all(remove=remove)

    @property
    def _unused_bytes(self) -> int:
        return self._room - sum(segment.size for segment in self._store.segments)

    def _orphans(self, wanted: Callable[[str], bool]) -> Iterator[LockedFile]:
        own = {segment.file.path.name for segment in self._store.segments}
        return self.folder.orphans(wanted, besides=own, on_error=self._health.note_write_error)

    def _remove_void_files(self) -> None:
        files, self._unremoved = self._unremoved, []
        while files:
            with self._health.watching():  # also over the closing of the file, which is what frees its room
                try:
                    files[-1].remove()
                except OSError as error:
                    self._health.note_write_error(error)
                    self._unremoved.append(files[-1])
                del files[-1]

    @contextmanager
    def _removing_if_unreadable(self, file: LockedFile) -> Iterator[None]:
        """Or else one bad sector would end each adoption, and the disk would never be used."""
        try:
            yield
            return
        except Damaged:
            self._health.note(Trouble.DAMAGED)
        except OSError as error:
            self._health.note(Trouble.UNREADABLE, error.strerror)
        file.remove()

    def _open_orphans(self) -> Iterator[Segment]:
        for file in self._orphans(self.labels.__contains__):
            size, segment = os.fstat(file.fd).st_size, None
            with self._removing_if_unreadable(file):
                segment = self.folder.open(file)
            if segment is None:
                continue
            if size < segment.size:
                self._health.note(Trouble.CUT_SHORT)
                segment.cut_to(segment.rows_within(size))
            if segment.state.rows:
                yield segment

    def _choose(self, orphans: list[Segment]) -> list[Segment]:
        chosen, room = [], self._unused_bytes
        for family in adoption.families(orphans, pool_id=self.header.pool_id):
            for segment, rows in zip(family, list(adoption.rows_to_keep(family, self._size)), strict=True):
                if rows < segment.state.rows:
                    segment.cut_to(rows)
                if rows and segment.size <= room:
                    chosen.append(segment)
                    room -= segment.size
        return chosen

    def _take(self, chosen: list[Segment]) -> None:
        """A daemon that has restarted was told of its own pod's resets, and needs to know of no others."""
        own = [segment for segment in chosen if segment.state.owner == self.header.pool_id]
        others, before = [segment for segment in chosen if segment not in own], self._store.blocks
        for segment in own:
            self._load(segment, void_before=self._store.reset_at)
        if others:
            if (heard := self._others_reset_at()) is None:
                self._waiting_since = min(self._waiting_since, time.monotonic())
                if time.monotonic() - self._waiting_since > deadlines.DIRECTORY_ANSWER:  # a new pod is still joining
                    self._health.note(Trouble.NO_DIRECTORY, seconds=Health.UNTIL_NEXT_TRY)
                return
            with self._health.watching():
                self.folder.note_reset(self.labels[-1], heard)
                noted = self._last_noted_reset()
            for segment in others:
                if self._load(segment, void_before=max(noted, self._store.reset_at)):
                    self._adopted_at[segment] = self._pool.now()
        self._may_grow, self._waiting_since = True, math.inf
        self._health.clear(Trouble.NO_DIRECTORY)
        if self._store.blocks > before:
            logging.info("Adopted %d blocks from the disk.", self._store.blocks - before)

    def _load(self, segment: Segment, *, void_before: int) -> bool:
        state, now = segment.state, self._pool.now()
        self._allowance.inherit(state.debt, at=state.debt_at / 1e9, now=now / 1e9)
        # A file from a machine whose clock is ahead must not void what is written to it from now on.
        state = state._replace(owner=self.header.pool_id, void_before=min(max(void_before, state.void_before), now))
        records = None
        with self._health.watching():
            with self._removing_if_unreadable(segment.file):
                records, damaged_pages = segment.read_table()
            if records is None:
                return False
            segment.write_state(state)
        if damaged_pages:
            self._health.note(Trouble.DAMAGED)
        used_at = records["used_at"]
        records["used_at"] = np.where(used_at > state.void_before, np.minimum(used_at, now), 0)
        return self._store.add(segment, records)

    def _create(self, wanted: Geometry) -> None:
        rows = min(wanted.rows, Geometry.within(self._make_room(wanted.file_bytes), wanted.block_bytes).rows)
        # Or else a volume on which a little comes free now and then would fill with tiny files.
        if not rows or (self._store.rows and rows < wanted.rows // _LEAST_SHARE_OF_A_SEGMENT):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        state = State(self.header.pool_id, rows, void_before=0, used_at=self._pool.now(), **self._debt())
        segment = self.folder.create(self.labels[-1], wanted._replace(rows=rows), state)
        if not self._store.add(segment, np.zeros(rows, RECORD)):
            segment.file.remove()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _make_room(self, size: int) -> int:
        """Return how much of it the volume has."""
        total, _, free = shutil.disk_usage(self.folder.path)
        # The kubelet evicts a pod whose emptyDir outgrows its limit, however much room the node has.
        if self._is_ephemeral or (total and free - size < total * _TIGHT_SHARE):
            with self.folder.turn():
                freed = 0
                for file in self._orphans(lambda label: label not in self.labels):
                    if freed < size:
                        freed += os.fstat(file.fd).st_size
                        file.remove()
                        os.ftruncate(file.fd, 0)  # its room comes back now, and not when it is closed
            free = shutil.disk_usage(self.folder.path).free
        return max(0, free - _KEPT_FREE_BYTES) if total else size  # some volumes do not say

    def _give_up(self, segment: Segment) -> None:
        file = self._drop(segment)
        with self._health.watching():
            file.release()

    def _drop(self, segment: Segment) -> LockedFile:
        self._store.drop(segment)
        self._adopted_at.pop(segment, None)
        self._unsynced.discard(segment)
        return segment.file

    def _last_noted_reset(self) -> int:
        return min(self.folder.last_reset(self.labels), self._pool.now())

    def _seconds(self) -> float:
        return self._pool.now() / 1e9

    def _debt(self) -> dict[str, int]:
        return {"debt": math.ceil(self._allowance.debt(self._seconds())), "debt_at": self._pool.now()}


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
