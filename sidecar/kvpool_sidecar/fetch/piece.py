"""Read one piece of a chain from one owner, under a write lease on this pool.

Invariant: a piece is committed only if its source has proven the bytes, and its slots are given up only once the source
can write no more. So a piece that is late keeps its slots after its fetch has moved on.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from kvpool.protocol.keys import Keys
from kvpool.protocol.layout import Header
from kvpool_sidecar.cache.leases import Holder, TooManyLeases
from kvpool_sidecar.cache.slots import NO_SLOTS
from kvpool_sidecar.fetch.source import Destination, Locations, Piece
from kvpool_sidecar.local_pool import LocalPool, StalePool


@dataclass(eq=False)
class PieceRead:
    """What it commits stays leased to `holder`. Other fetches that want the same keys wait for `ended` too."""

    pool: LocalPool
    holder: Holder
    lease: int
    keys: Keys
    is_wanted: Callable[[], bool]
    began: float = math.inf  # when its turn came
    ended: Future[None] = field(default_factory=Future)
    _admitted: int = 0
    _written: int = 0

    def run(self, locations: Locations, owner: int, header: Header, seconds: float) -> int:
        """Return how many blocks have arrived."""
        self.began = time.monotonic()
        if not (self.is_wanted() and locations.is_usable(owner)):  # a piece ahead in the queue may have failed
            return 0
        outcome = locations.read(owner, Piece(self.keys, header, self._reserve, seconds))
        if not (outcome.done() and outcome.result()):
            outcome.add_done_callback(lambda _: self._abort())
            return 0
        with suppress(StalePool, TooManyLeases):
            keys = self.keys[: self._admitted]
            self.pool.commit_and_read(self.holder, self.lease, keys, expires=math.inf, origin=locations.origin(owner))
        return self._written

    def _reserve(self, count: int) -> Destination:
        if self.is_wanted():
            with suppress(StalePool):
                leased = self.pool.write(self.holder, self.lease, self.keys[:count])
                self._admitted, self._written = leased.count, len(leased.slots)
                return Destination(leased.new, leased.slots)
        return Destination(NO_SLOTS, NO_SLOTS)

    def _abort(self) -> None:
        with suppress(StalePool):
            self.pool.abort(self.holder, self.lease)
