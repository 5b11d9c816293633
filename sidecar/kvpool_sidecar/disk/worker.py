"""The disk's one thread, which opens it once an engine has said what its blocks are, and all that others ask of it.

Whoever asks waits for a bounded time or not at all, since any call to the disk may never return.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from kvpool.protocol import deadlines
from kvpool.protocol.layout import Header
from kvpool.protocol.prefault import prefault
from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_common.api.status import Disk
from kvpool_common.auth.token import Token
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.cache.offers import Offer
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.disk.allowance import Allowance
from kvpool_sidecar.disk.folder import ANY_LABEL, Folder
from kvpool_sidecar.disk.format import Geometry, disk_size_for
from kvpool_sidecar.disk.health import Health, Trouble
from kvpool_sidecar.disk.lanes import buffer_bytes
from kvpool_sidecar.disk.source import DiskSource
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.disk.tenancy import Context, Tenancy
from kvpool_sidecar.disk.writer import Writer
from kvpool_sidecar.local_pool import LocalPool, StalePool
from kvpool_sidecar.settings import DiskSettings
from kvpool_sidecar.storage.pool_file import PoolFile

_IDLE_SECONDS = 0.25
_SHARE_FOR_UPKEEP = 20  # on a slow volume that many pods share, looking through the folder takes a while


class Engines(Protocol):
    @property
    def fingerprints(self) -> list[str]:
        """Of the engines that have attached to this carving, the latest last."""


class _Period:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, 0.0

    def hurry(self) -> None:
        self._next = 0.0

    def run_if_due(self, work: Callable[[], None]) -> None:
        if (began := time.monotonic()) >= self._next:
            try:
                work()
            finally:
                pause = min(_SHARE_FOR_UPKEEP * (time.monotonic() - began), 5 * self._seconds)
                self._next = time.monotonic() + max(self._seconds, pause)


class DiskWorker:
    def __init__(
        self,
        settings: DiskSettings,
        token: Token,
        *,
        pool: LocalPool,
        file: PoolFile,
        store: DiskStore,
        health: Health,
        source: DiskSource,
        engines: Engines,
        directory: DirectoryClient,
        reporter: Reporter,
    ) -> None:
        self.settings, self._token = settings, token
        self._pool, self._file, self._store, self._health, self._source = pool, file, store, health, source
        self._engines, self._directory, self._reporter = engines, directory, reporter
        self._context = Context(pool, store, health, Allowance(settings.write_rate), reporter.ask_for_others_reset)
        self._turn = threading.Lock()  # held for each step, so that a hand-over and the end can come in between
        self._folder: Folder | None = None
        self._open: tuple[Tenancy, Writer] | None = None
        self._fingerprints: list[str] = []
        self._kinds: frozenset[tuple[str, int]] = frozenset()  # each fingerprint and block size that it has served
        self._noted_reset_at = self._reset_at_start = 0
        self._closed = False
        self._upkeep, self._tables, self._times, self._clean_up = _Period(1), _Period(0.25), _Period(30), _Period(3600)

    def start(self) -> None:
        """Call this once the pool is allocated."""
        self._store.reset_at = self._reset_at_start = self._pool.reset_at
        start_vital_thread("prefault", lambda: prefault(self._file.memory, threading.Event()))
        start_vital_thread("disk", self._run)

    def expect_engine(self, fingerprint: str) -> None:
        """Call this before it is answered, so that its first lookups can find what earlier pods have left."""
        if fingerprint not in self._fingerprints or self._open is None:
            self._source.adopted.clear()
        self._pool.disk_due.set()

    def when_idle(self, then: Callable[[], None]) -> bool:
        """Unless this returns False, `then` is called once all that is due now is written, if the disk gets so far."""
        return self._source.idle.add(then)

    def record_reset(self, seconds: float) -> None:
        """Wait until the folder has the time of the pool's reset, which a kill could otherwise undo."""
        if not self._health.is_avoided:
            _run_for(seconds, self._note_reset)

    def keep(self, offer: Offer) -> Iterator[int]:
        """Write a leaving pool's last copies, and yield how many more are on a disk. Raises StalePool."""
        batches = self._write_last_copies(offer)
        thread = ThreadPoolExecutor(1, "disk-call")  # so that a disk that gets stuck does not hold up the caller
        while not self._health.is_stuck:
            batch = thread.submit(next, batches, None)
            while not wait([batch], _IDLE_SECONDS).done:
                if self._health.is_stuck:
                    return
            if (kept := batch.result()) is None:
                return
            yield kept

    def close(self) -> None:
        def save_and_release() -> None:
            with self._turn:
                self._follow_reset()
                self._note_reset()  # in case the volume has refused it before
                self._close_tenancy(remove=False)

        self._closed = True
        _run_for(deadlines.CLOSE_DISK, save_and_release)

    def status(self) -> Disk:
        opened, blocks, rate = self._open, self._store.blocks, self._health.recent_write_rate
        return Disk(
            blocks=blocks,
            bytes=blocks * opened[0].header.block_bytes if opened else 0,
            capacity_blocks=opened[0].capacity if opened else 0,
            size=self.settings.size,
            write_rate=self.settings.write_rate,
            recent_write_rate=round(rate),
            drive_writes_per_day=round(rate * DAY_SECONDS / self.settings.size, 3),
            held_back=self._health.held_back > 0,
        )

    def _write_last_copies(self, offer: Offer) -> Iterator[int]:
        done = 0
        while not self._closed:
            with self._turn:
                if self._open is None or done >= min(len(offer.keys), self._open[0].capacity):
                    return
                tenancy, writer = self._open
                batch = offer.part(slice(done, min(done + writer.batch_blocks, tenancy.capacity)))
                done += len(batch.keys)
                kept = writer.write_last_copies(batch)
                tenancy.save_tables(with_times=False)
            yield kept

    def _run(self) -> None:
        waiting: list[Callable[[], None]] = []
        while not self._closed:
            if not self._is_busy:
                for then in waiting:
                    then()
                self._pool.disk_due.wait(_IDLE_SECONDS)
                self._pool.disk_due.clear()
                waiting = self._source.idle.take()
            with self._turn, suppress(StalePool):
                if not self._closed:
                    self._step()

    @property
    def _is_busy(self) -> bool:
        return self._open is not None and self._open[1].is_busy

    def _step(self) -> None:
        self._follow_carving()
        self._follow_reset()
        self._try(lambda: self._upkeep.run_if_due(self._keep_up))
        if self._fingerprints:
            self._source.adopted.set()
        if self._open:
            tenancy, writer = self._open
            writer.write_next()
            self._tables.run_if_due(lambda: tenancy.save_tables(with_times=False))
            self._times.run_if_due(lambda: tenancy.save_tables(with_times=True))
            self._try(lambda: self._clean_up.run_if_due(tenancy.remove_old_orphans))

    def _follow_carving(self) -> None:
        header, fingerprints = self._pool.header, self._engines.fingerprints
        if self._open and self._open[0].header != header:
            self._follow_reset()
            self._close_tenancy(remove=False)
            self._upkeep.hurry()
        if fingerprints != self._fingerprints:
            self._fingerprints = fingerprints
            self._upkeep.hurry()

    def _follow_reset(self) -> None:
        if (reset_at := self._pool.reset_at) != self._store.reset_at:
            self._note_reset()
            if self._open:
                self._open[0].give_up_all(remove=True)
                self._upkeep.hurry()
            self._store.reset_at = reset_at

    def _note_reset(self) -> None:
        """For any thread. A reset from before this daemon's start waits for its label."""
        folder, opened, reset_at = self._folder, self._open, self._pool.reset_at
        if folder and reset_at > self._noted_reset_at and (opened or reset_at > self._reset_at_start):
            with self._health.reporting_errors(), self._health.watching():
                for label in [folder.secret.label(*kind) for kind in self._kinds] if opened else [ANY_LABEL]:
                    folder.note_reset(label, reset_at)
                self._noted_reset_at = reset_at

    def _keep_up(self) -> None:
        if (folder := self._folder_of_token()) is None:
            return
        if (header := self._pool.header) and self._fingerprints:
            self._kinds |= {(each, header.block_bytes) for each in self._fingerprints}
            labels = [folder.secret.label(each, header.block_bytes) for each in self._fingerprints]
            if self._open is None:
                self._open_tenancy(folder, header, labels)
            elif self._open[0].header == header:
                self._open[0].labels = labels
        if self._open:  # first, since it must take effect also on a volume that cannot be written
            self._open[0].hear_of_reset(self._reporter.others_reset_at or 0)
        with self._health.watching():
            folder.make()
        self._note_reset()
        if self._open:
            before = self._store.blocks
            self._open[0].keep_up()
            if self._store.blocks > before:  # peers that have started with this pod are about to ask for them
                self._reporter.flush(lambda _: None)

    def _folder_of_token(self) -> Folder | None:
        """No later sidecar could read what was written under a token that has been replaced."""
        with suppress(OSError):
            token = self._token.current()
            if token is not None and (self._folder is None or token != self._folder.token):
                self._close_tenancy(remove=True)
                self._folder, self._noted_reset_at = Folder(Path(self.settings.folder), token), 0
                logging.info("The disk's folder is %s.", self._folder.path)
        return self._folder

    def _open_tenancy(self, folder: Folder, header: Header, labels: list[str]) -> None:
        size, slot_bytes = self.settings.size, Geometry(header.block_bytes, 0).slot_bytes
        most = self._file.limits.disk_blocks(self._file.size, slots=header.slots, buffers=buffer_bytes(slot_bytes))
        room = size
        if most is not None and most < size // slot_bytes:
            room = min(size, disk_size_for(most, header.block_bytes))
        tenancy = Tenancy(self._context, folder, header, labels, settings=self.settings, room=room)
        if room < size:
            self._health.note(Trouble.NO_MEMORY, tenancy.capacity, seconds=math.inf)
        elif not tenancy.capacity:
            self._health.note(Trouble.TOO_SMALL, header.block_bytes, seconds=math.inf)
        self._open = tenancy, Writer(self._context, tenancy, self._directory, self._file.memory)

    def _close_tenancy(self, *, remove: bool) -> None:
        if self._open:
            self._open[0].end(remove=remove)
            self._open = None
            self._health.clear(Trouble.NO_MEMORY, Trouble.TOO_SMALL)

    def _try(self, work: Callable[[], None]) -> None:
        with self._health.reporting_errors():
            work()


def _run_for(seconds: float, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name="disk-call", daemon=True)
    thread.start()
    thread.join(seconds)
