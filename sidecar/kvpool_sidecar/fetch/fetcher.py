"""Take lookups and fetches, and give their work to threads.

There is a set of threads for each thing that can stall: the directory, the owners, and the engines that take the
answers. A fetch that waits, for an owner or for another fetch, takes none.
"""

import functools
import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Keys, Mask, leading
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.cache.leases import Holder, HolderKind, TooManyLeases
from kvpool_sidecar.counters import StatCounters
from kvpool_sidecar.fetch.chain import Chain, FetchRequest, SharedByFetches
from kvpool_sidecar.fetch.queues import WINDOW_PIECES, OwnerQueues, Work
from kvpool_sidecar.fetch.recent import RecentLookups
from kvpool_sidecar.fetch.source import BlockSource, Locations
from kvpool_sidecar.fetch.speeds import OwnerSpeeds
from kvpool_sidecar.local_pool import LocalPool, StalePool

MAX_WAITING = 1024  # fetches and lookups together

_THREADS = 16
_OWNERS_AT_ONCE = 32  # with full windows. Threads start only as they are needed.


@dataclass(eq=False)
class _Fetch:
    request: FetchRequest
    holder: Holder
    then: Callable[[], None]
    chain: Chain | None = None
    began: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Fetcher:
    def __init__(self, pool: LocalPool, source: BlockSource, counters: StatCounters) -> None:
        self._pool, self._source = pool, source
        self._locating = ThreadPoolExecutor(_THREADS, "locate")
        self._advancing = ThreadPoolExecutor(_THREADS, "fetch")
        reading = ThreadPoolExecutor(_OWNERS_AT_ONCE * WINDOW_PIECES, "read")
        queues, self._speeds = OwnerQueues(functools.partial(_submit, reading)), OwnerSpeeds()
        self._shared = SharedByFetches(pool, counters, queues, self._speeds, {})
        self._recent = RecentLookups()
        self._room = threading.Semaphore(MAX_WAITING)
        self._ids = itertools.count(1)
        self._running: set[_Fetch] = set()
        self._idle = threading.Condition()

    def locate(self, keys: Keys, here: Mask, *, then: Callable[[Mask, NDArray[np.float32]], None]) -> bool:
        """Find which keys are here or at the source, and how many seconds each would take to fetch.

        Return False, and never call `then`, if too busy.
        """

        def run() -> None:
            found, seconds, absent = here.copy(), np.zeros(len(keys), np.float32), keys[~here]
            if locations := self._source.locate(absent):
                found[~here] = listed = locations.masks.any(1)
                if listed.any() and (header := self._pool.header):
                    self._recent.add(absent, locations, now=time.monotonic())
                    seconds[~here] = self._speeds.seconds(locations, locations.masks, header.block_bytes)
            then(found, seconds)
            self._room.release()

        if not self._room.acquire(blocking=False):
            return False
        _submit(self._locating, run)
        return True

    def fetch(self, request: FetchRequest, *, then: Callable[[], None]) -> bool:
        """Call `then` while what was fetched is still leased. Return False, and never call it, if too busy."""
        if not self._room.acquire(blocking=False):
            return False
        fetch = _Fetch(request, Holder(request.pool_id, HolderKind.FETCH, str(next(self._ids))), then)
        _submit(self._locating, lambda: self._begin(fetch))
        return True

    def keep_up(self) -> None:
        """Call this a few times a second, so that fetches that wait say so, and end when they are cancelled."""
        self._recent.expire(time.monotonic())
        with self._idle:
            running = list(self._running)
        for fetch in running:
            if not fetch.lock.locked():
                self._wake(fetch)

    def wait_until_idle(self, seconds: float) -> None:
        with self._idle:
            self._idle.wait_for(lambda: not self._running, seconds)

    def _begin(self, fetch: _Fetch) -> None:
        with fetch.lock:
            with self._idle:
                self._running.add(fetch)
            with suppress(StalePool, TooManyLeases):
                fetch.chain = self._chain_of(fetch)
        self._advance(fetch)

    def _chain_of(self, fetch: _Fetch) -> Chain | None:
        header, request = self._pool.header, fetch.request
        if header is None or self._pool.leaving or request.cancelled:
            return None
        keys = request.keys[: header.slots]
        absent = ~self._pool.has(request.pool_id, keys)
        if not absent.any() or (found := self._find_owners(keys[absent])) is None:
            return None
        locations, masks = found
        owners = np.zeros((len(keys), masks.shape[1]), np.uint64)
        owners[absent] = masks
        owners = owners[: leading(~absent | owners.any(1))]
        return Chain(self._shared, request, fetch.holder, header, locations, owners, lambda: self._wake(fetch))

    def _find_owners(self, keys: Keys) -> tuple[Locations, OwnerMasks] | None:
        if found := self._recent.find(keys, now=time.monotonic()):
            return found
        locations = self._source.locate(keys)
        return None if locations is None else (locations, locations.masks)

    def _wake(self, fetch: _Fetch) -> None:
        _submit(self._advancing, lambda: self._advance(fetch))

    def _advance(self, fetch: _Fetch) -> None:
        with fetch.lock:
            if fetch in self._running:
                with suppress(StalePool, TooManyLeases):
                    if fetch.chain and fetch.chain.advance():
                        return
                self._end(fetch)
            with suppress(StalePool):  # also for a piece that ends after its fetch
                self._pool.release_all(fetch.holder)

    def _end(self, fetch: _Fetch) -> None:
        if fetch.chain and not (fetch.chain.is_whole or fetch.request.is_probe or fetch.request.cancelled):
            self._recent.discard(fetch.chain.locations)
        if fetch.chain and fetch.chain.arrived and not fetch.request.is_probe:
            self._shared.counters.fetches.add(time.monotonic() - fetch.began)
        fetch.then()
        if fetch.chain:
            fetch.chain.close()
            fetch.chain = None  # it refers back to the fetch
        with self._idle:
            self._running.remove(fetch)
            if not self._running:
                self._idle.notify_all()
        self._room.release()


def _submit(threads: ThreadPoolExecutor, work: Work) -> None:
    def finish(done: Future[None]) -> None:
        if error := done.exception():  # leases would leak, and a restart is safe
            traceback.print_exception(error)
            os._exit(1)

    threads.submit(work).add_done_callback(finish)
