"""Answer the calls of one attached engine.

Local calls are answered on the connection's own thread and never wait for another machine. The others go to the
fetcher's threads or the disk's, and their replies may overtake later ones.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol import deadlines, messages
from kvpool.protocol.bypass import Bypass
from kvpool.protocol.keys import Keys, Mask, unpack_distinct_keys, unpack_keys
from kvpool_common.process import steady_time
from kvpool_sidecar.cache.leases import Holder
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.disk.store import DiskStore
from kvpool_sidecar.disk.worker import DiskWorker
from kvpool_sidecar.engines.disk_follower import DiskFollower
from kvpool_sidecar.fetch.chain import FetchProgress, FetchRequest
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.local_pool import Leased, LocalPool

Send = Callable[[int, messages.Reply], None]


class Services(NamedTuple):
    """The parts of the sidecar that an engine's calls reach."""

    pool: LocalPool
    fetcher: Fetcher
    directory: DirectoryClient
    reporter: Reporter
    counters: StatCounters
    disk: DiskWorker | None
    disk_store: DiskStore


class _Fetching(NamedTuple):
    load: messages.Load
    request: FetchRequest


class EngineCalls:
    """The registry keeps the holder's carving in service until `close` has returned."""

    def __init__(self, holder: Holder, send: Send, services: Services) -> None:
        self.retired = False
        self._holder, self._send = holder, send
        self._pool, self._fetcher, self._directory, self._reporter, self._counters, self._disk, self._store = services
        self._handling = threading.Lock()  # so that `close` can wait for a call that has begun. Never held to send.
        self._closed = False
        self._fetching: dict[int, _Fetching] = {}
        self._probe: FetchRequest | None = None
        self._follower: DiskFollower | None = None
        self._pool.attach(holder)

    def handle(self, call: int, request: messages.Request) -> None:
        self._reply(call, lambda: self._answer(call, request))

    def close(self) -> None:
        """End the read leases. Write leases run on, since a rank may still be copying."""
        with self._handling:
            if not self._closed:
                self._closed = True
                for fetching in self._fetching.values():
                    fetching.request.cancelled = True
                self._cancel_probe()
                if self._follower:
                    self._follower.close()
                self._pool.detach(self._holder)

    def _reply(self, call: int, answer: Callable[[], messages.Reply | None]) -> None:
        with self._handling:
            try:
                reply = None if self._closed else answer()
            except ValueError as error:
                self._counters.add(Stat.ENGINE_PROTOCOL_ERRORS)
                reply = messages.Refused(str(error))
        if call and reply is not None:
            self._send(call, reply)

    def _answer(self, call: int, request: messages.Request) -> messages.Reply | None:
        """Return None if the call has no reply, or gets it later."""
        match request:
            case messages.Load():
                return self._load(call, request)
            case messages.Reserve():
                keys = unpack_distinct_keys(request.keys)
                self._note_use(keys, found=None)
                return self._granted(
                    self._pool.write(self._holder, call, keys, retried=request.retried, checkpoint=request.checkpoint)
                )
            case messages.Commit():
                return messages.Counted(self._pool.commit(self._holder, request.lease))
            case messages.Locate():
                return self._locate(call, unpack_keys(request.keys))
            case messages.GetPoolInfo():
                pool, directory = self._pool, self._directory
                return messages.PoolInfo(
                    pool.policy.name,
                    directory.joined,
                    directory.decode_share,
                    pool.peers_are_slow,
                    pool.engines,
                    self._disk.settings.size if self._disk else 0,
                )
            case messages.FollowDisk():
                self._follower = self._follower or DiskFollower(self._store, self._send)
                self._follower.ask(call, unpack_keys(request.keys))
                return None
            case messages.Flush():
                return self._flush(call)
        self._apply(request)
        return None

    def _apply(self, request: messages.Request) -> None:
        match request:
            case messages.Release():
                self._release(request)
            case messages.Abort():
                self._pool.abort(self._holder, request.lease)
            case messages.FinishedSending():
                self._pool.finished_sending(self._holder, unpack_distinct_keys(request.keys))
            case messages.EndClaims():
                self._pool.end_claims(self._holder, request.request)
            case messages.AddStats():
                self._add_stats(request)
            case messages.Probe():
                self._start_probe(unpack_distinct_keys(request.keys))
            case messages.PeersAreSlow():
                self._pool.note_peers_slow(self._holder, request.slow)
            case messages.Reset():
                self._cancel_probe()
                self._pool.reset_for(self._holder)
                if self._disk:
                    self._disk.record_reset(deadlines.RECORD_RESET)
            case messages.Retire():
                self.retired = True
                self._pool.retire(self._holder)
            case messages.Withdraw():
                self._pool.withdraw(self._holder, unpack_distinct_keys(request.keys))

    @property
    def _can_fetch(self) -> bool:
        return self._directory.joined or self._disk is not None

    def _flush(self, call: int) -> messages.Reply | None:
        def flush_reports() -> bool:
            return self._reporter.flush(lambda done: self._send(call, messages.Counted(int(done))))

        def after_disk() -> None:
            if not flush_reports():
                self._send(call, messages.Counted(0))

        is_flushing = self._disk.when_idle(after_disk) if self._disk else flush_reports()
        return None if is_flushing else messages.Counted(0)

    def _release(self, request: messages.Release) -> None:
        if fetching := self._fetching.get(request.lease):
            fetching.request.cancelled = True
        if self._pool.release(self._holder, request.lease, used=request.hit) and request.hit:
            self._counters.add(Stat.LOADED_TOKENS, max(0, request.tokens))
            if 0 < request.seconds <= deadlines.READ_LEASE:
                self._counters.loads.add(request.seconds)

    def _note_use(self, keys: Keys, *, found: int | None) -> None:
        if self._directory.uses.note(keys, found=found, now=steady_time()):
            self._pool.changed.set()

    def _start_probe(self, keys: Keys) -> None:
        self._cancel_probe()
        self._probe = FetchRequest(self._holder.pool_id, keys, lambda progress: None, is_probe=True)
        self._fetcher.fetch(self._probe, then=lambda: None)

    def _cancel_probe(self) -> None:
        if self._probe:
            self._probe.cancelled = True

    def _add_stats(self, stats: messages.AddStats) -> None:
        self._counters.add(Stat.MISSES, max(0, stats.misses))
        self._counters.add(Stat.LOOKUPS, max(0, stats.lookups))
        self._counters.add(Stat.SAVES_DROPPED_BY_ENGINES, max(0, stats.dropped))
        self._counters.add(Stat.SKIPPED_FETCHES, max(0, stats.skipped_fetches))
        for cause in Bypass:
            self._counters.add(cause, max(0, stats.bypassed.get(cause.value, 0)))
        asked = unpack_keys(stats.asked)
        self._note_use(asked, found=min(max(0, stats.found), len(asked)))

    def _load(self, call: int, load: messages.Load) -> messages.Reply | None:
        def tell_progress(progress: FetchProgress) -> None:
            part = self._granted(progress.new) if load.in_parts and progress.new.count else None
            self._send(call, messages.Progress(part, progress.arrived, progress.seconds_left))

        keys = unpack_distinct_keys(load.keys)
        if load.fetch:
            self._counters.add(Stat.LOOKUPS)
        leased = self._read(call, keys)
        if load.fetch and leased.count < len(keys) and self._can_fetch and call not in self._fetching:
            request = FetchRequest(self._holder.pool_id, keys, tell_progress)
            if self._fetcher.fetch(request, then=lambda: self._reply(call, lambda: self._finish_load(call))):
                self._fetching[call] = _Fetching(load, request)
                return None
        return self._answer_load(load, keys, leased)

    def _finish_load(self, call: int) -> messages.Reply | None:
        load, request = self._fetching.pop(call)
        return None if request.cancelled else self._answer_load(load, request.keys, self._read(call, request.keys))

    def _locate(self, call: int, keys: Keys) -> messages.Reply | None:
        def answer(found: Mask, seconds: NDArray[np.float32]) -> None:
            on_disk = self._store.has(keys).tobytes() if self._store.blocks else b""
            self._send(call, messages.Found(found.tobytes(), seconds.tobytes(), on_disk))

        self._counters.add(Stat.LOOKUPS)
        here = self._pool.has(self._holder.pool_id, keys)
        if self._can_fetch and self._fetcher.locate(keys, here, then=answer):
            return None
        return messages.Found(here.tobytes())

    def _read(self, call: int, keys: Keys) -> Leased:
        return self._pool.read(self._holder, call, keys, expires=time.monotonic() + deadlines.READ_LEASE)

    def _answer_load(self, load: messages.Load, keys: Keys, leased: Leased) -> messages.Reply:
        if load.is_prompt:
            self._note_use(keys, found=leased.count)
        return self._granted(leased) if leased.count else messages.Counted(0)

    def _granted(self, leased: Leased) -> messages.Granted:
        slots, generations, new = leased.slots.tobytes(), leased.generations.tobytes(), leased.new.tobytes()
        return messages.Granted(self._holder.pool_id, leased.count, slots, generations, new)
