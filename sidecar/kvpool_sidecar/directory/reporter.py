"""Keep the directory in step with this pool, on a thread of its own, and apply the directory's answers to the pool.

After any trouble the sidecar joins again and lists its whole pool, so nothing is ever retried or merged. That is also
what happens when the pool is carved again, when the token changes, or when the sidecar's group does.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys
from kvpool_common.api.defaults import DEFAULT_POLICY
from kvpool_common.api.reports import DiskReport, Hint, Report
from kvpool_common.api.status import MemberStatus
from kvpool_common.policy import POLICIES
from kvpool_common.process import StateLog
from kvpool_sidecar.cache.reports import REPORT_KEYS
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.back_off import FIRST_SECONDS, BackOff
from kvpool_sidecar.directory.client import DirectoryClient, ReportAnswer
from kvpool_sidecar.directory.stream import StreamEnded
from kvpool_sidecar.local_pool import LocalPool, ReportsLost, StalePool

MERGE_SECONDS = 0.1  # after a report, changes gather for this long: the metaserver pays by the call

_STATUS_SECONDS = 0.25  # between two statuses, at the least
_MAX_FLUSHES = 1024


class ReportedDisk(Protocol):
    earlier_reset_at: int

    def start_reports(self) -> None: ...

    def stop_reports(self) -> None: ...

    def take_report(self) -> tuple[DiskReport | None, bool]: ...

    def refresh(self, keys: Keys) -> object: ...


class Reporter:
    """`group` names the sidecars that this one can exchange blocks with, and `fingerprint` its blocks' kind."""

    def __init__(
        self,
        pool: LocalPool,
        directory: DirectoryClient,
        counters: StatCounters,
        *,
        disk: ReportedDisk,
        status: Callable[[], MemberStatus],
        group: Callable[[], str],
        fingerprint: Callable[[], str],
    ) -> None:
        self.has_tried = False
        self._disk = disk
        self._others_reset: tuple[str, int] | None = None  # for which fingerprint, and when, as this membership heard
        self._is_alone = False
        self._pool, self._directory, self._counters = pool, directory, counters
        self._status, self._group, self._fingerprint = status, group, fingerprint
        self._pool_id: int | None = None  # of the carving that this membership lists
        self._flushes: list[Callable[[bool], None]] = []
        self._flushes_sent = 0  # of those, how many the report on its way covers
        self._flushes_lock = threading.Lock()
        self._hurry = threading.Event()
        self._leaving = self._status_wanted = False
        self._log, self._counts_log = StateLog(), StateLog()

    def run(self, metaservers: Sequence[str]) -> None:
        back_off, self._is_alone = BackOff(), not metaservers
        for address in itertools.cycle(metaservers):
            if self._leaving:
                return
            try:
                self._stay_joined(address)
            except (StreamEnded, ValueError, OSError) as error:
                if self._leaving:
                    return
                message = f"Not sharing for now: the metaserver at {address} is out of reach or refuses ({error})."
                self._log.note(logging.WARNING, message, state="apart")
                self.has_tried = True
                self._rest(back_off.after_failure(time.monotonic()))

    def flush(self, then: Callable[[bool], None]) -> bool:
        """Unless this returns False, `then` will learn whether the directory got all the changes made so far."""
        with self._flushes_lock:
            if not self._directory.joined or len(self._flushes) >= _MAX_FLUSHES:
                return False
            self._flushes.append(then)
        self._wake()
        return True

    def wait_for_flush(self, seconds: float, *, with_status: bool = False) -> None:
        flushed = threading.Event()
        if with_status:
            self._status_wanted = True
        if self.flush(lambda _: flushed.set()):
            flushed.wait(seconds)

    @property
    def others_reset_at(self) -> int | None:
        """When another pod of this fingerprint was last reset: 0 if none was, and None if that is not known."""
        fingerprint, at = self._others_reset or (None, None)
        if self._is_alone:
            return 0
        return at if fingerprint == self._fingerprint() and self._directory.joined else None

    def ask_for_others_reset(self) -> int | None:
        self.wait_for_flush(deadlines.DIRECTORY_QUERY)
        return self.others_reset_at

    def leave(self) -> None:
        self._leaving = True
        self._directory.leave()

    def on_policy(self, name: str, owner_threshold: int) -> None:
        # For a policy of a later release any of ours is safe, since a policy only sets priorities.
        self._pool.set_policy(POLICIES.get(name, POLICIES[DEFAULT_POLICY]), owner_threshold)

    def on_hint(self, hint: Hint) -> None:
        pool_id = self._pool_id
        if pool_id is not None:
            with suppress(StalePool, ReportsLost):
                self._pool.apply_hint(pool_id, hint)

    def on_disk_refresh(self, keys: Keys) -> None:
        self._disk.refresh(keys)

    def on_stream_end(self) -> None:
        self._wake()

    def _rest(self, seconds: float) -> None:
        """A sidecar that has blocks to hand over cannot wait long."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, FIRST_SECONDS))
            if self._pool.leaving:
                return

    def _stay_joined(self, address: str) -> None:
        """Return when the pool must be listed anew, or the sidecar is leaving."""
        group = self._group()
        self._directory.join(address, self, group=group, status=self._status())
        self.has_tried = True
        self._disk.start_reports()
        try:
            with suppress(StalePool, ReportsLost):
                self._report_changes(address, group)
        finally:
            self._directory.leave()
            self._pool_id = self._others_reset = None
            self._pool.stop_reports()
            self._disk.stop_reports()
            self._end_flushes(None, done=False)

    def _report_changes(self, address: str, group: str) -> None:
        status_sent, fingerprint_sent = 0.0, ""
        while not self._leaving:
            self._pool.changed.clear()
            self._hurry.clear()
            self._flushes_sent = len(self._flushes)  # counted first, so that the report has all that came before them
            if self._pool_id is None:
                self._pool_id = self._pool.start_reports()
            report, behind = (None, False) if self._pool_id is None else self._pool.take_report(self._pool_id)
            disk_report, disk_behind = self._disk.take_report()
            status = None
            is_other_kind = self._fingerprint() != fingerprint_sent  # the directory files a reset under that
            if self._status_wanted or is_other_kind or time.monotonic() - status_sent >= _STATUS_SECONDS:
                self._status_wanted, fingerprint_sent = False, self._fingerprint()
                if group != self._group() or not self._directory.has_current_token():
                    return
                status, status_sent = self._status(), time.monotonic()
            answer = self._send(report, disk_report, status)
            self._log.note(logging.INFO, f"Joined the metaserver at {address}.")  # once, and again after it was away
            if report:
                self._apply_counts(report, answer.owner_counts)
            if behind or disk_behind or answer.more_hints:
                continue
            self._end_flushes(self._flushes_sent, done=True)
            inserted = len(report.saved) + len(report.spare) + len(report.taken_over) if report else 0
            if (report or disk_report) and inserted < REPORT_KEYS:
                self._hurry.wait(MERGE_SECONDS)
            self._pool.changed.wait(deadlines.MEMBER_HEARTBEAT if status else _STATUS_SECONDS)

    def _send(self, report: Report | None, disk: DiskReport | None, status: MemberStatus | None) -> ReportAnswer:
        """Resets are told as ages, since the machines' clocks need not agree."""
        pool = self._pool
        follows, reset_at = pool.follows_resets, max(pool.reset_at, self._disk.earlier_reset_at)
        followed = self._fingerprint() if follows or pool.has_disk else ""
        since_reset = max(0, pool.now() - reset_at) if reset_at else None
        answer = self._directory.report(
            report, status, disk=disk, since_reset=since_reset, follow_resets=followed, on_late=self._on_late
        )
        age = answer.since_others_reset
        self._others_reset = _, others_reset_at = followed, 0 if age is None else pool.now() - age
        if follows and followed and pool.hear_of_reset(others_reset_at):
            logging.info("Dropped the pool's blocks, since another pod was reset while no reset could reach this one.")
        return answer

    def _on_late(self) -> None:
        self._log.note(logging.WARNING, "Not sharing for now: the metaserver does not answer.", state="apart")
        self._end_flushes(None, done=False)

    def _apply_counts(self, report: Report, packed: bytes) -> None:
        assert self._pool_id is not None, "a report is about a carving"
        try:
            self._pool.apply_owner_counts(self._pool_id, report, np.frombuffer(packed, np.uint16))
        except ValueError as error:
            self._counters.add(Stat.METASERVER_PROTOCOL_ERRORS)
            self._counts_log.note(logging.ERROR, f"Ignored the metaserver's owner counts: {error}.", state="bad")

    def _end_flushes(self, count: int | None, *, done: bool) -> None:
        """Answer the first `count` flushes, or all."""
        with self._flushes_lock:
            ended = self._flushes[:count]
            del self._flushes[:count]
        self._flushes_sent = 0
        for then in ended:
            then(done)

    def _wake(self) -> None:
        self._hurry.set()
        self._pool.changed.set()
