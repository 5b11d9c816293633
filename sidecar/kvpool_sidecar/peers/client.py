"""Calls to other sidecars. A peer that fails is avoided for a few seconds, and shown as unreachable for a minute."""

import logging
import threading
import time

import grpc

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub
from kvpool_common.auth.token import Token
from kvpool_common.serving.rpc import describe, open_channel
from kvpool_sidecar.directory.client import Peer
from kvpool_sidecar.peers import auth
from kvpool_sidecar.transport.base import LocalAgent

_SHOWN_SECONDS = 60.0
_MOST_SHOWN = 8


class PeerFailed(Exception):
    pass


class PeerClient:
    def __init__(self, token: Token) -> None:
        self._token = token
        self._lock = threading.Lock()
        self._stubs: dict[Peer, PeerStub] = {}  # a channel closes when its last call and stub are gone
        self._failed_at: dict[Peer, float] = {}

    def lease(self, peer: Peer, keys: Keys, block_bytes: int, reader: LocalAgent | None) -> pb.LeaseAnswer:
        request = pb.LeaseRequest(keys=keys.tobytes(), block_bytes=block_bytes)
        if reader:
            request.agent = reader.name
            request.agent_ports.extend(map(str, reader.ports()))
        try:
            answer = auth.call(self._stub(peer).Lease, request, self._token.to_offer(), timeout=deadlines.PEER_CALL)
        except (grpc.RpcError, OSError, ValueError) as error:
            raise PeerFailed(describe(error)) from error
        if len(answer.slots) % 8 or len(answer.slots) > 8 * len(keys):
            raise PeerFailed("its lease is malformed")
        return answer

    def release(self, peer: Peer, lease: str) -> bool:
        """Return whether the peer confirms that the lease held throughout."""
        request = pb.ReleaseRequest(lease=lease)
        try:
            return auth.call(
                self._stub(peer).Release, request, self._token.to_offer(), timeout=deadlines.PEER_CALL
            ).held
        except (grpc.RpcError, OSError, ValueError):
            return False

    def offer(self, peer: Peer, request: pb.TakeOverRequest, *, timeout: float) -> pb.TakeOverAnswer:
        try:
            return auth.call(self._stub(peer).TakeOver, request, self._token.to_offer(), timeout=timeout)
        except (grpc.RpcError, OSError, ValueError) as error:
            raise PeerFailed(describe(error)) from error

    def note_success(self, peer: Peer) -> None:
        with self._lock:
            if self._failed_at.pop(peer, None):
                logging.info("Fetching from %r works again.", peer.name)

    def note_failure(self, peer: Peer, why: str) -> None:
        with self._lock:
            if peer not in self._failed_at:
                logging.warning("Cannot fetch from %r at %s: %s.", peer.name, peer.address, why)
            self._failed_at[peer] = time.monotonic()
            self._stubs.pop(peer, None)

    def avoided(self) -> set[Peer]:
        with self._lock:
            return {peer for peer, at in self._failed_at.items() if time.monotonic() - at < deadlines.AVOID_PEER}

    def unreachable(self) -> list[str]:
        with self._lock:
            return sorted({peer.name[:253] for peer in self._failed_at})[:_MOST_SHOWN]

    def keep_only(self, roster: dict[int, Peer]) -> None:
        with self._lock:
            members, now = set(roster.values()), time.monotonic()
            self._stubs = {peer: stub for peer, stub in self._stubs.items() if peer in members}
            self._failed_at = {p: at for p, at in self._failed_at.items() if p in members and now - at < _SHOWN_SECONDS}

    def _stub(self, peer: Peer) -> PeerStub:
        with self._lock:
            if peer not in self._stubs:
                self._stubs[peer] = PeerStub(open_channel(peer.address))
            return self._stubs[peer]
