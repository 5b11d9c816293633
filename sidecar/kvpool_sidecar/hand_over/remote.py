"""The giver's view of the fleet, over gRPC: the metaserver names the takers, and each is then called directly.

Two machines' clocks need not agree. A taker says what time it has, and the giver converts all times by the difference.
The answer's delay makes blocks seem a little older than they are, and never younger, which is the safe side of a reset.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import Header
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_sidecar.cache.offers import Offer, Room
from kvpool_sidecar.directory.client import DirectoryClient, Peer
from kvpool_sidecar.hand_over import wire
from kvpool_sidecar.hand_over.giver import Taken
from kvpool_sidecar.hand_over.taker import OWN_LOADS_SECONDS, READ_SECONDS, TURN_SECONDS
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.peers.client import PeerClient, PeerFailed
from kvpool_sidecar.settings import Settings

OVERTIME_SECONDS = 0.5  # for the piece that is under way when time is up

_OFFER_SECONDS = TURN_SECONDS + OWN_LOADS_SECONDS + READ_SECONDS + deadlines.PEER_CALL
_REJOIN_SECONDS = 2.0  # for a metaserver that is restarting
_RETRY_SECONDS = 0.05


class RemoteOthers:
    def __init__(
        self,
        pool: LocalPool,
        directory: DirectoryClient,
        peers: PeerClient,
        *,
        settings: Settings,
        header: Header,
        fingerprint: Callable[[], str],
        seconds_left: Callable[[], float],
    ) -> None:
        self._pool, self._directory, self._peers = pool, directory, peers
        self._settings, self._header, self._fingerprint = settings, header, fingerprint
        self._seconds_left = seconds_left
        self.a_call_failed = False
        # Measured once for each taker, so that its pieces keep their order exactly.
        self._clocks_ahead: dict[Peer, int] = {}

    def rooms(self) -> dict[Peer, Room] | None:
        if not self._settings.metaservers:
            return {}
        give_up = time.monotonic() + min(_REJOIN_SECONDS, self._seconds_left())
        while (takers := self._directory.takers(self._fingerprint())) is None:
            if time.monotonic() >= give_up:
                return None
            time.sleep(_RETRY_SECONDS)
        with ThreadPoolExecutor(len(takers) + 1, "ask-room") as threads:
            rooms = dict(zip(takers, threads.map(self._room_of, takers), strict=True))
        return {taker: room for taker, room in rooms.items() if room}

    def last_copies(self, keys: Keys) -> Mask | None:
        is_alone = not self._settings.metaservers
        elsewhere = np.zeros(len(keys), bool) if is_alone else self._directory.held_by_those_staying(keys)
        return None if elsewhere is None else ~elsewhere & self._pool.has(self._header.pool_id, keys)

    def adopt(self, taker: Peer, blocks: Offer) -> Taken | None:
        offer = wire.pack_offer(blocks, ahead=self._clocks_ahead[taker])
        return self._taken(taker, blocks, self._call(taker, offer, deadlines.PEER_CALL, adopt=True))

    def offer(self, taker: Peer, blocks: Offer) -> Taken | None:
        offer = wire.pack_offer(blocks, ahead=self._clocks_ahead[taker])
        while (answer := self._call(taker, offer, _OFFER_SECONDS)) and answer.busy and self._seconds_left() > 0:
            time.sleep(_RETRY_SECONDS)  # other leaving pods have its attention
        return self._taken(taker, blocks, answer)

    def _taken(self, taker: Peer, blocks: Offer, answer: pb.TakeOverAnswer | None) -> Taken | None:
        if answer is None or len(answer.held) != len(blocks.keys):
            return None
        held = np.frombuffer(answer.held, np.uint8) != 0
        room = wire.unpack_room(answer.room, ahead=self._clocks_ahead[taker])
        return Taken(held, answer.moved, room, answer.waited_seconds)

    def _room_of(self, taker: Peer) -> Room | None:
        if (answer := self._call(taker, pb.Offer(), deadlines.PEER_CALL)) is None:
            return None
        ahead = self._clocks_ahead.setdefault(taker, answer.now - self._pool.now())
        return wire.unpack_room(answer.room, ahead=ahead)

    def _call(self, taker: Peer, offer: pb.Offer, seconds: float, *, adopt: bool = False) -> pb.TakeOverAnswer | None:
        """Return None if it fails or declines."""
        request = pb.TakeOverRequest(
            address=str(self._settings.advertised),
            name=self._settings.name,
            fingerprint=self._fingerprint(),
            block_bytes=self._header.block_bytes,
            offer=offer,
            adopt=adopt,
        )
        try:
            answer = self._peers.offer(taker, request, timeout=min(seconds, self._seconds_left() + OVERTIME_SECONDS))
        except PeerFailed as error:
            self.a_call_failed = True
            logging.warning("Cannot hand blocks over to %r at %s: %s.", taker.name, taker.address, error)
            return None
        return answer if answer.HasField("room") else None
