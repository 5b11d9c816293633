"""Keep the directory in step with this pool, in the background, and ask it who holds what.

After any trouble the stream is replaced and the whole pool is listed again, so nothing needs to be retried.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys, distinct, unpack_keys
from kvpool.protocol.messages import PoolInfo
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.reports import Hint, OwnerMasks, Report
from kvpool_common.api.status import MemberStatus
from kvpool_common.auth.token import Token
from kvpool_common.policy import Policy
from kvpool_common.process import StateLog
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.changes import REPORT_KEYS
from kvpool_sidecar.directory.stream import DirectoryStream, StreamEnded
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.settings import Settings

_STATUS_SECONDS = 0.25  # at the most often
_MERGE_SECONDS = 0.1  # after a report, changes gather for this long: the metaserver pays by the call
_RETRY_SECONDS = 0.5
_MAX_FLUSHES = 1024


class Peer(NamedTuple):
    address: str
    name: str
    stream: int  # tells a sidecar from its successor at the same address


class Owners(NamedTuple):
    masks: OwnerMasks
    roster: dict[int, Peer]


class DirectoryClient:
    def __init__(
        self,
        settings: Settings,
        store: LocalPool,
        token: Token,
        status: Callable[[], MemberStatus],
        group: Callable[[], str],
    ) -> None:
        self._settings, self._store, self._token, self._status, self._group = settings, store, token, status, group
        self._stream: DirectoryStream | None = None  # once it has been answered
        self._listed: BlockPool | None = None  # the carving that the stream is about
        self._share: float | None = None
        self._flushes: list[Callable[[bool], None]] = []
        self._changed, self._hurry = threading.Event(), threading.Event()
        self._leaving = False
        self._log, self._counts_log = StateLog(), StateLog()
        self.roster: dict[int, Peer] = {}
        self.has_tried = not settings.metaservers

    @property
    def sharing(self) -> bool:
        return self._stream is not None

    def pool_info(self) -> PoolInfo:
        return PoolInfo(self._store.policy.value, self.sharing, self._share if self.sharing else None)

    def report_soon(self) -> None:
        if not self._changed.is_set():
            self._changed.set()

    def flush(self, then: Callable[[bool], None]) -> bool:
        """Under the store's lock. Unless this returns False, `then` will learn whether the directory got all."""
        if not self.sharing or len(self._flushes) >= _MAX_FLUSHES:
            return False
        self._flushes.append(then)
        self._wake()
        return True

    def owners(self, keys: Keys) -> Owners | None:
        """Return None if the metaserver does not say in time."""
        if (stream := self._stream) is None or not len(keys):
            return None
        try:
            packed = stream.ask(pb.Request(query=keys.tobytes()), timeout=deadlines.DIRECTORY_QUERY).owner_masks
        except StreamEnded:
            return None
        if not packed or len(packed) % (8 * len(keys)):
            self._store.tallies.protocol_errors["metaserver"] += 1
            return None
        return Owners(np.frombuffer(packed, np.uint64).reshape(len(keys), -1), self.roster)

    def leave(self) -> None:
        self._leaving = True
        if stream := self._stream:
            stream.close()

    def run(self) -> None:
        for address in itertools.cycle(self._settings.metaservers):
            try:
                self._stay_joined(address)
            except (StreamEnded, ValueError, OSError) as error:
                if self._leaving:
                    return
                message = f"Not sharing for now: the metaserver at {address} is out of reach or refuses ({error})."
                self._log.note(logging.WARNING, message, state="apart")
                self.has_tried = True
                time.sleep(_RETRY_SECONDS)

    def _stay_joined(self, address: str) -> None:
        """Return when the pool must be listed anew."""
        stream = DirectoryStream(address, self._token, on_answer=self._take_in, on_end=self._wake)
        try:
            hello = pb.Hello(address=str(self._settings.advertised), group=self._group())
            stream.ask(
                pb.Request(hello=hello, status=self._status().model_dump_json()), timeout=deadlines.DIRECTORY_ANSWER
            )
            self._stream, self.has_tried = stream, True
            self._log.note(logging.INFO, f"Joined the metaserver at {address}.")
            self._report_changes(stream, hello.group)
        finally:
            stream.close()
            with self._store.lock:
                self._stream = None
                if self._listed:
                    self._listed.changes.close()
                self._listed, flushes, self._flushes = None, self._flushes, []
            for then in flushes:
                then(False)

    def _report_changes(self, stream: DirectoryStream, group: str) -> None:
        status_sent = 0.0
        while not self._leaving:
            self._changed.clear()
            self._hurry.clear()
            with self._store.lock:
                if not self._follow_carving():
                    return
                changes = self._listed.changes if self._listed else None
                report = changes.take() if changes and changes.pending else None
                behind, flushes = bool(changes and changes.pending), len(self._flushes)
            request = pb.Request(report=_packed(report) if report else None)
            stale = time.monotonic() - status_sent < _STATUS_SECONDS
            if not stale:
                if group != self._group() or not self._token.is_still(stream.token):
                    return
                request.status, status_sent = self._status().model_dump_json(), time.monotonic()
            answer = stream.ask(request, timeout=deadlines.DIRECTORY_ANSWER)
            if report:
                self._apply_counts(report, answer.owner_counts)
            if behind or answer.more_hints:
                continue
            with self._store.lock:
                done, self._flushes = self._flushes[:flushes], self._flushes[flushes:]
            for then in done:
                then(True)
            self._rest(report, until_heartbeat=_STATUS_SECONDS if stale else deadlines.MEMBER_HEARTBEAT)
        raise StreamEnded("leaving")

    def _rest(self, sent: Report | None, *, until_heartbeat: float) -> None:
        if sent and len(sent.saved) + len(sent.spare) < REPORT_KEYS:
            self._hurry.wait(_MERGE_SECONDS)
        self._changed.wait(until_heartbeat)

    def _follow_carving(self) -> bool:
        """Return whether this stream can go on."""
        pool = self._store.leases.pool if self._store.leases else None
        if self._listed is None and pool is not None:
            self._listed = pool
            pool.changes.open()
        return pool is self._listed and (pool is None or pool.changes.is_open)

    def _apply_counts(self, report: Report, packed: bytes) -> None:
        with self._store.lock:
            try:
                if pool := self._current_pool():
                    pool.apply_owner_counts(report, np.frombuffer(packed, np.uint16))
            except ValueError as error:
                self._store.tallies.protocol_errors["metaserver"] += 1
                self._counts_log.note(logging.ERROR, f"Ignored the metaserver's owner counts: {error}.", state="bad")

    def _take_in(self, answer: pb.Answer) -> None:
        if answer.HasField("roster"):
            self.roster = {m.number: Peer(m.address, m.name, m.stream) for m in answer.roster.members}
        if answer.HasField("pool_info"):
            pool_info = answer.pool_info
            self._share = pool_info.decode_share if pool_info.HasField("decode_share") else None
            # A policy of a later release: any of ours is safe, since a policy only sets priorities.
            policy = Policy(pool_info.policy) if pool_info.policy in list(Policy) else Policy.TWO_CLASS
            with self._store.lock:
                self._store.set_policy(policy, pool_info.owner_threshold)
        for hint in answer.hints:
            with self._store.lock:
                if pool := self._current_pool():
                    pool.apply_hint(Hint(hint.promote, distinct(unpack_keys(hint.keys)), hint.seen))

    def _current_pool(self) -> BlockPool | None:
        leases = self._store.leases
        return self._listed if leases and leases.pool is self._listed else None

    def _wake(self) -> None:
        self._hurry.set()
        self._changed.set()


def _packed(report: Report) -> pb.Report:
    return pb.Report(
        number=report.number,
        removed=report.removed.tobytes(),
        saved=report.saved.tobytes(),
        spare=report.spare.tobytes(),
        retained=report.retained.tobytes(),
    )
