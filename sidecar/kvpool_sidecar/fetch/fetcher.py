"""Bring the missing blocks of a chain from a `BlockSource` into this pool, head first and in pieces.

A fetch holds a read lease on each block of its chain as soon as that is here, so that it never evicts its own. Fetches
that want the same piece share one read.

Invariant: a piece is committed only if its source has proven the bytes, and its slots are given up only once the source
can write no more. So a piece that is late keeps its slots after the fetch has moved on.
"""

import itertools
import math
import os
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Indices, Keys, Mask, leading
from kvpool.protocol.layout import Header
from kvpool_sidecar.cache.leases import Holder, HolderKind, TooManyLeases
from kvpool_sidecar.cache.slots import NO_SLOTS
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.fetch.routes import exclude_owner, longest_run
from kvpool_sidecar.fetch.source import BlockSource, Destination, Locations, Piece
from kvpool_sidecar.local_pool import LocalPool, StalePool

MAX_WAITING = 1024  # fetches and lookups together

_THREADS = 16
_PIECE_BYTES = 64 << 20
_PIECE_BLOCKS = 8192


@dataclass(eq=False)
class FetchRequest:
    """Its maker may set `cancelled` at any time. The fetcher moves the deadline on with each piece that arrives."""

    pool_id: int
    keys: Keys
    on_progress: Callable[[], None]
    cancelled: bool = False
    deadline: float = field(default_factory=lambda: time.monotonic() + deadlines.FETCH_PROGRESS)

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.cancelled else max(0.0, self.deadline - time.monotonic())


class Fetcher:
    def __init__(self, pool: LocalPool, source: BlockSource, counters: StatCounters) -> None:
        self._pool, self._source, self._counters = pool, source, counters
        self._fetching = ThreadPoolExecutor(_THREADS, "fetch")
        self._locating = ThreadPoolExecutor(_THREADS, "locate")  # apart, so that slow fetches delay no lookup
        self._room = threading.Semaphore(MAX_WAITING)
        self._ids = itertools.count(1)
        self._running, self._idle = 0, threading.Condition()
        self._under_way: dict[bytes, threading.Event] = {}  # by a piece's first key

    def locate(self, keys: Keys, here: Mask, *, then: Callable[[Mask], None]) -> bool:
        """Find which keys are here or at the source. Return False, and never call `then`, if too busy."""

        def run() -> None:
            found = here.copy()
            if locations := self._source.locate(keys[~here]):
                found[~here] = locations.masks.any(1)
            then(found)

        return self._submit(self._locating, run)

    def fetch(self, request: FetchRequest, *, then: Callable[[], None]) -> bool:
        """Call `then` while what was fetched is still leased. Return False, and never call it, if too busy."""
        holder = Holder(request.pool_id, HolderKind.FETCH, str(next(self._ids)))

        def run() -> None:
            with self._counted_as_running(), suppress(StalePool, TooManyLeases):
                self._fetch(request, holder)
            then()
            with suppress(StalePool):
                self._pool.release_all(holder)

        return self._submit(self._fetching, run)

    def wait_until_idle(self, seconds: float) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._running, seconds)

    @contextmanager
    def _counted_as_running(self) -> Iterator[None]:
        with self._idle:
            self._running += 1
        yield
        with self._idle:
            self._running -= 1
            self._idle.notify_all()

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

    def _fetch(self, request: FetchRequest, holder: Holder) -> None:
        header = self._pool.header
        if header is None or self._pool.leaving or not request.seconds_left:
            return
        keys = request.keys[: header.slots]
        absent = ~self._pool.has(request.pool_id, keys)
        locations = self._source.locate(keys[absent])
        if locations is None:
            return
        owners = np.zeros((len(keys), locations.masks.shape[1]), np.uint64)
        owners[absent] = locations.masks
        missing = self._hold(request, holder, np.arange(leading(~absent | owners.any(1))))
        piece_blocks = min(_PIECE_BLOCKS, max(1, _PIECE_BYTES // header.block_bytes))
        while len(missing) and request.seconds_left:
            run = longest_run(owners[missing[:piece_blocks]], first=random.choice([0, *locations.numbers()]))
            if run is None:
                return
            positions = missing[: run.length]
            has_second_owner = bool(np.bitwise_count(owners[positions[0]]).sum() > 1)
            read = _PieceRead(self._pool, holder, next(self._ids), request, has_second_owner)
            tried = self._read_once(read, keys.take(positions, 0), header, locations, run.member)
            still_missing = self._hold(request, holder, positions)
            missing = np.concatenate([still_missing, missing[run.length :]])
            if tried and len(still_missing):
                exclude_owner(owners, run.member)
            if len(still_missing) < len(positions) and len(missing):
                request.deadline = time.monotonic() + deadlines.FETCH_PROGRESS
                request.on_progress()

    def _hold(self, request: FetchRequest, holder: Holder, positions: Indices) -> Indices:
        """Lease the blocks at these positions that are here, and return the other positions."""
        if request.cancelled:
            return positions
        keys = request.keys.take(positions, 0)
        return positions[~self._pool.read_present(holder, next(self._ids), keys, expires=math.inf)]

    def _read_once(self, read: "_PieceRead", keys: Keys, header: Header, locations: Locations, owner: int) -> bool:
        """Read a piece, unless another fetch is reading its start. Return whether the owner has had its chance."""
        if not locations.is_usable(owner):  # a fetch that this one waited for may have found it wanting
            return True
        name, ended = keys[0].tobytes(), threading.Event()
        theirs = self._under_way.setdefault(name, ended)
        if theirs is not ended:
            theirs.wait(read.request.seconds_left)
            return False
        try:
            if read.request.cancelled or self._pool.has(read.request.pool_id, keys[:1])[0]:
                return False
            self._counters.add(Stat.FETCHED_BYTES, read.run(keys, header, locations, owner) * header.block_bytes)
        finally:
            del self._under_way[name]
            ended.set()
        return True


@dataclass
class _PieceRead:
    """The write lease of one piece. Where there is a second owner, a stalled one must leave time to try it."""

    pool: LocalPool
    holder: Holder
    lease: int
    request: FetchRequest
    has_second_owner: bool
    admitted: int = 0
    written: int = 0

    def run(self, keys: Keys, header: Header, locations: Locations, owner: int) -> int:
        """Return how many blocks have arrived."""
        outcome = locations.read(owner, Piece(keys, header, lambda count: self._reserve(keys[:count]), self._seconds))
        if not (outcome.done() and outcome.result()):
            outcome.add_done_callback(lambda _: self._abort())
            return 0
        self.pool.commit_and_read(self.holder, self.lease, keys[: self.admitted], expires=math.inf)
        return self.written

    def _reserve(self, keys: Keys) -> Destination:
        if not self.request.cancelled:
            with suppress(StalePool):
                leased = self.pool.write(self.holder, self.lease, keys)
                self.admitted, self.written = leased.count, len(leased.slots)
                return Destination(leased.new, leased.slots)
        return Destination(NO_SLOTS, NO_SLOTS)

    def _seconds(self) -> float:
        left = max(0.0, self.request.deadline - time.monotonic())
        return left / 2 if self.has_second_owner else left

    def _abort(self) -> None:
        with suppress(StalePool):
            self.pool.abort(self.holder, self.lease)
