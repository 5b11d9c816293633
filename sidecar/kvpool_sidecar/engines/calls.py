"""Answer the calls of one attached engine.

Local calls are answered on the connection's own thread and never wait for another machine. The others go to the
fetcher's threads, and their replies may overtake later ones.
"""

import time
from typing import Protocol

from kvpool.protocol import deadlines, messages
from kvpool.protocol.keys import Indices, Keys, unpack_distinct_keys, unpack_keys
from kvpool_sidecar.cache.leases import Leases
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.fetch.fetcher import Fetch, Fetcher
from kvpool_sidecar.local_pool import LocalPool


class Line(Protocol):
    def send(self, call: int, reply: messages.Reply) -> None: ...

    def send_without_waiting(self, call: int, reply: messages.Counted) -> bool:
        """Return whether it was sent."""


class EngineCalls:
    """The pool is not carved again while an engine is attached, so `leases` stays the store's until `close`."""

    def __init__(
        self, engine: str, line: Line, *, store: LocalPool, leases: Leases, directory: DirectoryClient, fetcher: Fetcher
    ) -> None:
        self.engine, self.closed = engine, False
        self._line, self._store, self._leases, self._pool = line, store, leases, leases.pool
        self._directory, self._fetcher = directory, fetcher
        self._fetching: dict[int, Fetch] = {}

    def handle(self, call: int, request: messages.Request) -> None:
        with self._store.lock:
            if self.closed:
                return
            try:
                reply = self._answer(call, request)
            except ValueError as error:
                self._store.tallies.protocol_errors["engine"] += 1
                reply = messages.Refused(str(error))
            changed = self._pool.changes.pending
        if call and reply is not None:
            self._line.send(call, reply)
        if isinstance(request, messages.Reserve) and isinstance(reply, messages.Granted):
            with self._store.lock:
                if not self.closed:
                    self._leases.prepare(self.engine, call)
        if changed:
            self._directory.report_soon()

    def close(self) -> None:
        """Under the store's lock. WriteLease leases run on, since a rank may still be copying."""
        if not self.closed:
            self.closed = True
            self._leases.release_all(self)
            for errand in self._fetching.values():
                errand.wanted = False

    def _answer(self, call: int, request: messages.Request) -> messages.Reply | None:
        match request:
            case messages.Load():
                return self._load(call, unpack_distinct_keys(request.keys), fetch=request.fetch)
            case messages.Reserve():
                keys = unpack_distinct_keys(request.keys)
                write = self._leases.write(
                    self.engine, call, keys, retried=request.retried, checkpoint=request.checkpoint
                )
                return self._granted(len(write.chain), write.slots, write.new.tobytes())
            case messages.Commit():
                return self._commit(call, request.lease)
            case messages.Locate():
                return self._locate(call, unpack_keys(request.keys))
            case messages.GetPoolInfo():
                return self._directory.pool_info()
            case messages.Flush():
                flushing = self._directory.flush(lambda done: self._line.send(call, messages.Counted(int(done))))
                return None if flushing else messages.Counted(0)
        self._obey(request)
        return None

    def _obey(self, request: messages.Request) -> None:
        match request:
            case messages.Release():
                if errand := self._fetching.get(request.lease):
                    errand.wanted = False
                self._leases.release(self, request.lease, hit=request.hit)
            case messages.Abort():
                self._leases.abort(self.engine, request.lease)
            case messages.Demote():
                self._pool.demote(unpack_distinct_keys(request.keys))
            case messages.EndClaims():
                self._leases.end_claims(self.engine, request.request)
            case messages.AddStats():
                self._store.tallies.misses += max(0, request.misses)
                self._store.tallies.lookups += max(0, request.lookups)
                self._pool.counts.dropped_saves += max(0, request.dropped)
            case messages.Reset():
                self._pool.reset()

    def _commit(self, call: int, lease: int) -> messages.Reply | None:
        """The engine need not wait for the bookkeeping: no other call is handled until the lock is free."""
        told = False

        def foretell(stored: int) -> None:
            nonlocal told
            told = self._line.send_without_waiting(call, messages.Counted(stored))

        stored = self._leases.commit(self.engine, lease, foretell if call else None)
        return None if told else messages.Counted(stored)

    def _load(self, call: int, keys: Keys, *, fetch: bool) -> messages.Reply | None:
        self._store.tallies.lookups += fetch
        slots = self._lease(call, keys)
        if fetch and len(slots) < len(keys) and self._directory.sharing and call not in self._fetching:
            errand = Fetch(self._leases, keys, lambda: self._line.send(call, messages.Progress()))
            if self._fetcher.fetch(errand, then=lambda: self._finish_load(call, errand)):
                self._fetching[call] = errand
                return None
        return self._read_grant(slots)

    def _finish_load(self, call: int, errand: Fetch) -> None:
        with self._store.lock:
            del self._fetching[call]
            try:
                reply = self._read_grant(self._lease(call, errand.keys)) if errand.wanted else None
            except ValueError as error:
                reply = messages.Refused(str(error))
        if reply is not None:
            self._line.send(call, reply)

    def _locate(self, call: int, keys: Keys) -> messages.Reply | None:
        self._store.tallies.lookups += 1
        here = self._pool.has(keys)
        if self._directory.sharing and self._fetcher.locate(
            keys, here, then=lambda found: self._line.send(call, messages.Found(found.tobytes()))
        ):
            return None
        return messages.Found(here.tobytes())

    def _lease(self, call: int, keys: Keys) -> Indices:
        return self._leases.read(self, call, keys, expires=time.monotonic() + deadlines.READ_LEASE)

    def _read_grant(self, slots: Indices) -> messages.Reply:
        return self._granted(len(slots), slots) if len(slots) else messages.Counted(0)

    def _granted(self, count: int, slots: Indices, new: bytes = b"") -> messages.Granted:
        generations = self._pool.slots.generations.take(slots)
        return messages.Granted(self._pool.pool_id, count, slots.tobytes(), generations.tobytes(), new)
