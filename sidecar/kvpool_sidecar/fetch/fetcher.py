"""Bring the missing blocks of a chain from peers into this pool, head first.

Each piece is leased at its source, READ, and committed only if the source then confirms that the lease held. A piece
whose READ is late keeps its slots until the READ has ended, since data may still land in them.
"""

import itertools
import os
import random
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from kvpool.copy import runs
from kvpool.protocol import deadlines
from kvpool.protocol.keys import Indices, Keys, Mask, leading
from kvpool_common.api.proto.peer_pb2 import LeaseAnswer
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.cache.leases import Leases
from kvpool_sidecar.directory.client import DirectoryClient, Peer
from kvpool_sidecar.fetch.routes import exclude_owner, longest_run
from kvpool_sidecar.local_pool import FETCHER, LocalPool
from kvpool_sidecar.peers.client import PeerFailed, Peers
from kvpool_sidecar.transport.agent_messages import Read
from kvpool_sidecar.transport.nixl import Transport

MAX_ERRANDS = 1024

_THREADS = 16
_PIECE_BYTES = 64 << 20
_PIECE_BLOCKS = 8192


@dataclass(eq=False)
class Fetch:
    leases: Leases
    keys: Keys
    tell_progress: Callable[[], None]
    wanted: bool = True
    has_second_source: bool = False  # for the piece at hand
    deadline: float = field(default_factory=lambda: time.monotonic() + deadlines.FETCH_PROGRESS)
    pinned: list[Indices] = field(default_factory=list)  # so that the errand never evicts its own blocks

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() if self.wanted else 0.0

    @property
    def seconds_for_read(self) -> float:
        """A stalled source must leave time to try another."""
        return max(0.0, self.deadline - time.monotonic()) / (2 if self.has_second_source else 1)

    def progress(self) -> None:
        self.deadline = time.monotonic() + deadlines.FETCH_PROGRESS
        self.tell_progress()


class Fetcher:
    def __init__(self, store: LocalPool, directory: DirectoryClient, peers: Peers, transport: Transport) -> None:
        self._store, self._directory, self._peers, self._transport = store, directory, peers, transport
        self._fetching = ThreadPoolExecutor(_THREADS, "fetch")
        self._locating = ThreadPoolExecutor(_THREADS, "locate")  # apart, so that slow fetches delay no lookup
        self._room = threading.Semaphore(MAX_ERRANDS)
        self._lease_ids = itertools.count(1)
        self._under_way: dict[bytes, threading.Event] = {}  # by a piece's first key

    def locate(self, keys: Keys, here: Mask, *, then: Callable[[Mask], None]) -> bool:
        """Find which keys are here or at a usable peer. Return False, and never call `then`, if too busy."""
        return self._submit(self._locating, lambda: then(here | self._sources(keys, ~here)[0].any(1)))

    def fetch(self, errand: Fetch, *, then: Callable[[], None]) -> bool:
        """Call `then` while what was fetched is still pinned. Return False, and never call it, if too busy."""

        def run() -> None:
            self._fetch(errand)
            then()
            with self._store.lock:
                for slots in errand.pinned if errand.leases is self._store.leases else ():
                    errand.leases.pool.release(slots)

        return self._submit(self._fetching, run)

    def _submit(self, threads: ThreadPoolExecutor, work: Callable[[], None]) -> bool:
        def finish(done: Future[None]) -> None:
            self._room.release()
            if error := done.exception():  # leases would leak, and a restart is safe
                traceback.print_exception(error)
                os._exit(1)

        if not self._room.acquire(blocking=False):
            return False
        threads.submit(work).add_done_callback(finish)
        return True

    def _sources(self, keys: Keys, wanted: Mask) -> tuple[OwnerMasks, dict[int, Peer]]:
        """Return the usable owners of the `wanted` keys, with a row for every key."""
        owners = self._directory.owners(keys[wanted]) if self._transport.agent else None
        if owners is None:
            return np.zeros((len(keys), 1), np.uint64), {}
        masks = np.zeros((len(keys), owners.masks.shape[1]), np.uint64)
        masks[wanted] = owners.masks
        if avoided := self._peers.avoided():
            for member in (member for member, peer in owners.roster.items() if peer in avoided):
                exclude_owner(masks, member)
        return masks, owners.roster

    def _fetch(self, errand: Fetch) -> None:
        pool = errand.leases.pool
        keys = errand.keys[: pool.slots.capacity]
        with self._store.lock:
            if errand.seconds_left <= 0:
                return
            absent = ~pool.has(keys)
            piece_blocks = min(_PIECE_BLOCKS, max(1, _PIECE_BYTES // self._store.file.header.block_bytes))
        masks, roster = self._sources(keys, absent)
        missing = self._pin_present(errand, np.arange(leading(~absent | (np.bitwise_or.reduce(masks, axis=1) != 0))))
        while len(missing) and errand.seconds_left > 0:
            run = longest_run(masks[missing[:piece_blocks]], first=random.choice([0, *roster]))
            if run is None:
                return
            piece, peer = missing[: run.length], roster.get(run.member)
            errand.has_second_source = bool(np.bitwise_count(masks[piece[0]]).sum() > 1)
            # The errand that this one waited for may have found the peer wanting.
            tried = peer is None or peer in self._peers.avoided() or self._fetch_once(errand, piece, peer)
            still_missing = self._pin_present(errand, piece)
            missing = np.concatenate([still_missing, missing[run.length :]])
            if tried and len(still_missing):
                exclude_owner(masks, run.member)
            if len(still_missing) < len(piece) and len(missing):
                errand.progress()

    def _pin_present(self, errand: Fetch, positions: Indices) -> Indices:
        """Return the positions whose blocks are not here."""
        with self._store.lock:
            if not errand.wanted:  # its engine may be gone, and the pool carved again
                return positions
            slots = errand.leases.pool.slots.find(errand.keys.take(positions, 0))
            errand.pinned.append(slots[slots >= 0])
            errand.leases.pool.slots.pin(errand.pinned[-1])
        return positions[slots < 0]

    def _fetch_once(self, errand: Fetch, piece: Indices, peer: Peer) -> bool:
        """Fetch a piece, or wait for the errand that is fetching its start already and return False."""
        keys, ended = errand.keys.take(piece, 0), threading.Event()
        name = keys[0].tobytes()
        theirs = self._under_way.setdefault(name, ended)
        if theirs is not ended:
            theirs.wait(errand.seconds_left)
            return False
        try:
            with self._store.lock:
                if not errand.wanted or errand.leases.pool.has(keys[:1])[0]:
                    return False
                block_bytes = self._store.file.header.block_bytes
            lease = self._peers.lease(peer, keys, block_bytes, self._transport.agent)
            if lease.slots:
                self._introduce(peer, lease)
                self._transfer(errand, keys[: len(lease.slots) // 8], peer, lease)
            self._peers.note_success(peer)
        except PeerFailed as error:
            self._store.tallies.failed_fetches += 1
            self._peers.note_failure(peer, str(error))
        finally:
            del self._under_way[name]
            ended.set()
        return True

    def _introduce(self, peer: Peer, lease: LeaseAnswer) -> None:
        try:
            self._transport.introduce(lease.agent, lease.agent_ports)
        except (OSError, ValueError) as error:
            self._peers.release(peer, lease.lease)
            raise PeerFailed(str(error)) from error

    def _transfer(self, errand: Fetch, keys: Keys, peer: Peer, lease: LeaseAnswer) -> None:
        leases, write_id = errand.leases, next(self._lease_ids)
        with self._store.lock:
            write = leases.write(FETCHER, write_id, keys, fetched=True) if errand.wanted else None
            header = self._store.file.header

        def abort(_: object = None) -> None:
            with self._store.lock:
                leases.abort(FETCHER, write_id)

        error = ""
        if write and len(write.slots):
            here, there, lengths = runs(write.slots, np.frombuffer(lease.slots, np.intp)[write.new])
            spans = np.stack([here, there, lengths]).astype(np.uint64) * header.block_bytes
            spans += np.array([[header.data_offset], [lease.slot_zero], [0]], np.uint64)
            reading = self._transport.read(Read(lease.agent, lease.agent_metadata, spans.tobytes()))
            patience = errand.seconds_for_read
            try:
                error = reading.result(patience)
            except TimeoutError:
                reading.add_done_callback(abort)
                if patience < deadlines.FAIR_READ:
                    return
                self._transport.forget(lease.agent)
                raise PeerFailed("a READ took too long") from None
        held = self._peers.release(peer, lease.lease)
        if error or not held:
            abort()
            self._transport.forget(lease.agent)
            raise PeerFailed(error or "it did not confirm that the lease held")
        if write:
            self._commit(errand, write_id, write.keys, len(write.slots) * header.block_bytes)

    def _commit(self, errand: Fetch, write_id: int, keys: Keys, moved_bytes: int) -> None:
        with self._store.lock:
            errand.leases.commit(FETCHER, write_id)
            errand.pinned.append(errand.leases.pool.pin(keys))
            self._store.tallies.fetched_bytes += moved_bytes
        self._directory.report_soon()
