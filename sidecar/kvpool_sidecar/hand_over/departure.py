"""A sidecar's hand-over from start to end: when it begins, how long it may take, and what is said of it.

It begins at SIGTERM, or earlier, when the `--leave-file` appears: Kubernetes signals a native sidecar only after the
engine has ended, but runs its `preStop` hook as soon as the pod is deleted. The work has a thread of its own, so that
the daemon's heartbeats go on and nothing that it waits for can hold up the exit.

A disk that outlives the pod gets the last copies that no pod has taken. Peers have the first half of the time to
themselves, so that a slow link does not leave the disk none.
"""

import logging
import math
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from kvpool_common.api.hand_over import EXIT_SECONDS, HandOver, Loss
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.directory.client import DirectoryClient, Peer
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.disk.worker import DiskWorker
from kvpool_sidecar.engines.registry import EngineRegistry
from kvpool_sidecar.hand_over.giver import Giver, find_last_copies
from kvpool_sidecar.hand_over.remote import OVERTIME_SECONDS, RemoteOthers
from kvpool_sidecar.local_pool import LocalPool, StalePool
from kvpool_sidecar.peers.client import PeerClient
from kvpool_sidecar.settings import Settings

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 8.0
_RESTART_SECONDS = 5.0  # for a taker that has failed to get a new daemon or agent
_LAST_WORDS_SECONDS = 0.5
_MARGIN = 1.2  # on an estimate of time


class Departure:
    """The daemon's main thread calls the methods. Any thread may read `record`."""

    def __init__(
        self,
        settings: Settings,
        pool: LocalPool,
        engines: EngineRegistry,
        directory: DirectoryClient,
        peers: PeerClient,
        reporter: Reporter,
        disk: DiskWorker | None,
    ) -> None:
        self.deadline = self._peers_deadline = math.inf
        self._disk, self._on_disk = disk if disk and not disk.settings.ephemeral else None, 0
        self._settings, self._pool, self._engines = settings, pool, engines
        self._directory, self._peers, self._reporter = directory, peers, reporter
        self._id, self._began, self._block_bytes = uuid.uuid4().hex, 0.0, 0
        self._giver: Giver[Peer] | None = None
        self._final: HandOver | None = None
        self._finishing = threading.Lock()
        self._stopping, self._over = threading.Event(), threading.Event()

    @property
    def record(self) -> HandOver | None:
        """None until the sidecar is leaving."""
        return self._final or (self._progress() if self._pool.leaving else None)

    def watch_leave_file(self) -> None:
        if self._settings.leave_file and not self._pool.leaving:
            with suppress(OSError):  # its age counts, since this daemon may have replaced one that had begun
                self._begin(seconds_ago=max(0.0, time.time() - Path(self._settings.leave_file).stat().st_mtime))

    def stop(self) -> None:
        """The sidecar is to end, so the hand-over no longer waits for takers to appear."""
        self._stopping.set()
        self.watch_leave_file()
        if not self._pool.leaving:
            self._begin(seconds_ago=0.0)

    def wait(self, seconds: float) -> bool:
        """Return whether the sidecar may end now."""
        left = self.deadline + OVERTIME_SECONDS - time.monotonic()
        if self._pool.leaving and not self._over.wait(max(0.0, min(seconds, left))):
            if left > seconds:
                return False
            self._finish()
        return True

    def _begin(self, *, seconds_ago: float) -> None:
        if self._settings.hand_over_seconds and (self._settings.metaservers or self._disk):
            self._began = time.monotonic() - seconds_ago
            self.deadline = self._began + self._settings.hand_over_seconds
            self._pool.begin_leaving()
            logging.info("Leaving, with %.0f s to hand blocks over.", self._seconds_left())
            start_vital_thread("hand-over", self._run)

    def _seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def _seconds_for_peers(self) -> float:
        return max(0.0, min(self.deadline, self._peers_deadline) - time.monotonic())

    def _run(self) -> None:
        if header := self._pool.header:
            others = RemoteOthers(
                self._pool,
                self._directory,
                self._peers,
                settings=self._settings,
                header=header,
                fingerprint=lambda: self._engines.fingerprint,  # after a restart, the engine attaches a moment later
                seconds_left=self._seconds_for_peers,
            )
            self._block_bytes = header.block_bytes
            self._giver = Giver(
                lambda: self._pool.inventory(header.pool_id),
                others,
                block_bytes=header.block_bytes,
                seconds_left=self._seconds_for_peers,
                clock=time.monotonic,
            )
            with suppress(StalePool):
                if self._disk:
                    self._peers_deadline = time.monotonic() + self._seconds_left() / 2
                self._give(self._giver, others, header.pool_id)
        self._finish()

    def _give(self, giver: Giver[Peer], others: RemoteOthers, pool_id: int) -> None:
        """Look again for as long as the pod is here anyway.

        A new pod may join, a save that was open may end, and another pod may evict a copy that seemed safe.
        """
        pause, patient_until = _FIRST_PAUSE_SECONDS, None
        while True:
            was_stopping = self._stopping.is_set()
            giver.run()
            was_cut_short, self._peers_deadline = not self._seconds_for_peers(), math.inf
            if self._disk:
                self._leave_on_disk(self._disk, others, pool_id)
            if was_cut_short and self._seconds_left():
                continue
            if (giver.a_taker_failed or others.a_call_failed) and patient_until is None:
                patient_until = time.monotonic() + _RESTART_SECONDS
            may_recover = giver.left > self._on_disk and time.monotonic() < (patient_until or 0)
            spare_seconds = self._seconds_left() - _FIRST_PAUSE_SECONDS
            if spare_seconds <= 0 or (was_stopping and not may_recover):
                return
            if was_stopping:
                time.sleep(min(_FIRST_PAUSE_SECONDS, spare_seconds))
            else:
                self._stopping.wait(min(pause, spare_seconds))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _leave_on_disk(self, disk: DiskWorker, others: RemoteOthers, pool_id: int) -> None:
        blocks = self._pool.inventory(pool_id)
        last = find_last_copies(others, blocks.keys)
        kept = 0
        for count in disk.keep(blocks if last is None else blocks.part(last)):
            kept += count
            self._on_disk = max(self._on_disk, kept)
            if not self._seconds_left():
                return
        self._on_disk = kept

    def _finish(self) -> None:
        with self._finishing:
            if self._final is None:
                self._final = record = self._progress().model_copy(update={"finished": True})
                if record.had_blocks:
                    curable = record.cause in (Loss.NO_TIME, Loss.NO_DIRECTORY)
                    logging.log(logging.WARNING if curable else logging.INFO, "%s", record.describe())
                    self._reporter.wait_for_flush(_LAST_WORDS_SECONDS, with_status=True)
        self._over.set()

    def _progress(self) -> HandOver:
        record, giver = HandOver(id=self._id, name=self._settings.name, block_bytes=self._block_bytes), self._giver
        if giver is not None:
            record.handed_over, record.seconds = giver.handed_over, round(giver.seconds, 3)
            record.on_disk, record.lost = min(self._on_disk, giver.left), max(0, giver.left - self._on_disk)
            record.cause = giver.cause if record.lost else ""
            if record.lost and self._disk and not self._seconds_left():
                record.cause = Loss.NO_TIME
            if record.cause == Loss.NO_TIME and (more := giver.seconds_needed) is not None:
                needed = time.monotonic() - self._began + more
                record.grace_seconds_needed = math.ceil(needed * _MARGIN) + EXIT_SECONDS
        return record
