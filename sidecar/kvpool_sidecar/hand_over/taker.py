"""Answer a leaving sidecar's offers, by fetching from it what this pool has room for.

This pod's own loads go first. So it takes one piece at a time, whatever the number of givers, and before each it waits
for its own fetches to end. That wait is bounded, or a busy fleet would hand nothing over.
"""

import itertools
import threading
import time
from contextlib import suppress

from kvpool.protocol import deadlines
from kvpool.protocol.layout import Header, slots_in
from kvpool_common.address import Address
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.cache.offers import NEVER, Offer, Room
from kvpool_sidecar.cache.slots import NO_SLOTS
from kvpool_sidecar.directory.client import Peer
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.engines.registry import EngineRegistry
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.fetch.source import Destination, Piece
from kvpool_sidecar.hand_over import wire
from kvpool_sidecar.local_pool import LocalPool, StalePool
from kvpool_sidecar.peers.service import MAX_CALLS
from kvpool_sidecar.peers.source import PeerSource

OWN_LOADS_SECONDS = 0.25
TURN_SECONDS = 0.5
READ_SECONDS = 2.0

_MOST_WAITING = MAX_CALLS // 4  # the other threads are for leases


class Taker:
    def __init__(
        self,
        pool: LocalPool,
        engines: EngineRegistry,
        source: PeerSource,
        fetcher: Fetcher,
        reporter: Reporter,
    ) -> None:
        self._pool, self._engines, self._source = pool, engines, source
        self._fetcher, self._reporter = fetcher, reporter
        self._turn, self._waiting = threading.Lock(), threading.Semaphore(_MOST_WAITING)
        self._ids = itertools.count(1)

    def answer(self, request: pb.TakeOverRequest) -> pb.TakeOverAnswer:
        """Raises ValueError if the request is malformed."""
        offer, giver = wire.unpack_offer(request.offer), Peer(str(Address.parse(request.address)), request.name, 0)
        answer = pb.TakeOverAnswer()
        if self._pool.leaving or not self._source.can_read:
            return answer
        brings_blocks = len(offer.keys) > 0 and not request.adopt
        size = self._engines.prepare_to_take(request.fingerprint, request.block_bytes, carve=brings_blocks)
        if size is None:
            return answer
        header = self._pool.header
        with suppress(StalePool):
            if header is None or header.block_bytes != request.block_bytes:  # the first offer will carve it
                slots = slots_in(size, request.block_bytes)
                room = Room(slots, slots, 0, NEVER, self._pool.reset_at)
            else:
                if request.adopt:
                    answer.held = self._pool.adopt(header.pool_id, offer).tobytes()
                elif len(offer.keys):
                    self._take_in_turn(offer, giver, header, answer)
                    answer.held = self._pool.has(header.pool_id, offer.keys).tobytes()
                else:
                    self._reporter.wait_for_flush(deadlines.PEER_CALL / 2)
                room = self._pool.room(header.pool_id)
            answer.room.CopyFrom(wire.pack_room(room._replace(has_engine=self._engines.identity is not None)))
            answer.now = self._pool.now()
        return answer

    def _take_in_turn(self, offer: Offer, giver: Peer, header: Header, answer: pb.TakeOverAnswer) -> None:
        asked = time.monotonic()
        if not self._wait_for_turn():
            answer.busy = True
            return
        try:
            self._fetcher.wait_until_idle(OWN_LOADS_SECONDS)
            answer.waited_seconds = time.monotonic() - asked
            wanted = ~self._pool.has(header.pool_id, offer.keys)
            if wanted.any():
                answer.moved = self._take(offer.part(wanted), giver, header)
        finally:
            self._turn.release()

    def _wait_for_turn(self) -> bool:
        if not self._waiting.acquire(blocking=False):
            return False
        has_turn = self._turn.acquire(timeout=TURN_SECONDS)
        self._waiting.release()
        return has_turn

    def _take(self, offer: Offer, giver: Peer, header: Header) -> int:
        """As in a fetch, the slots are published only if the bytes are proven, and freed only once the READ is over."""
        holder, lease = Holder(header.pool_id, HolderKind.FETCH, "take-over"), next(self._ids)

        def reserve(count: int) -> Destination:
            with suppress(StalePool):
                return Destination(*self._pool.write_offered(holder, lease, offer.part(slice(count))))
            return Destination(NO_SLOTS, NO_SLOTS)

        def abort(_: object) -> None:
            with suppress(StalePool):
                self._pool.abort(holder, lease)

        outcome = self._source.read(giver, Piece(offer.keys, header, reserve, READ_SECONDS))
        if outcome.done() and outcome.result():
            return self._pool.commit(holder, lease)
        outcome.add_done_callback(abort)
        return 0
