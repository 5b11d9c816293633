"""Calls to other sidecars.

A peer that fails is avoided for a few seconds. One failure says little, since a restart is enough to cause it. So the
peer is shown as unreachable only if the next try fails too, and then until one succeeds, or for a minute.
"""

import logging
import threading
import time
from typing import NamedTuple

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


class _Failures(NamedTuple):
    """Since the last success."""

    first: float
    last: float

    def is_recent(self) -> bool:
        return time.monotonic() - self.last < deadlines.AVOID_PEER

    def is_shown(self) -> bool:
        # Pieces that were under way together fail together, and the next try comes only after the peer was avoided.
        return self.last - self.first >= deadlines.AVOID_PEER and time.monotonic() - self.last < _SHOWN_SECONDS


class PeerClient:
    def __init__(self, token: Token) -> None:
        self._token = token
        self._lock = threading.Lock()
        self._stubs: dict[Peer, PeerStub] = {}  # a channel closes when its last call and stub are gone
        self._failures: dict[Peer, _Failures] = {}

    def lease(
        self, peer: Peer, keys: Keys, block_bytes: int, reader: LocalAgent | None, *, from_disk: bool
    ) -> pb.LeaseAnswer:
        request = pb.LeaseRequest(keys=keys.tobytes(), block_bytes=block_bytes, from_disk=from_disk)
        if reader:
            request.agent = reader.name
            request.agent_ports.extend(map(str, reader.ports()))
        answer = self._call_lease(peer, request)
        if len(answer.slots) % 8 or len(answer.slots) > 8 * len(keys):
            raise PeerFailed("its lease is malformed")
        return answer

    def refresh(self, peer: Peer, keys: Keys, block_bytes: int, *, from_disk: bool) -> None:
        request = pb.LeaseRequest(keys=keys.tobytes(), block_bytes=block_bytes, refresh=True, from_disk=from_disk)
        self._call_lease(peer, request)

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
            if self._failures.pop(peer, None):
                logging.info("Fetching from %r works again.", peer.name)

    def note_failure(self, peer: Peer, why: str) -> None:
        with self._lock:
            now, earlier = time.monotonic(), self._failures.get(peer)
            if earlier is None:
                logging.warning("Cannot fetch from %r at %s: %s.", peer.name, peer.address, why)
            self._failures[peer] = _Failures(earlier.first if earlier else now, now)
            self._stubs.pop(peer, None)

    def avoided(self) -> set[Peer]:
        with self._lock:
            return {peer for peer, failures in self._failures.items() if failures.is_recent()}

    def is_avoided(self, peer: Peer) -> bool:
        failures = self._failures.get(peer)
        return failures is not None and failures.is_recent()

    def unreachable(self) -> list[str]:
        with self._lock:
            shown = {peer.name[:253] for peer, failures in self._failures.items() if failures.is_shown()}
        return sorted(shown)[:_MOST_SHOWN]

    def keep_only(self, roster: dict[int, Peer]) -> None:
        with self._lock:
            members = set(roster.values())
            self._stubs = {peer: stub for peer, stub in self._stubs.items() if peer in members}
            self._failures = {peer: failures for peer, failures in self._failures.items() if peer in members}

    def _call_lease(self, peer: Peer, request: pb.LeaseRequest) -> pb.LeaseAnswer:
        timeout = deadlines.PEER_CALL + (deadlines.PEER_DISK if request.from_disk else 0)
        try:
            return auth.call(self._stub(peer).Lease, request, self._token.to_offer(), timeout=timeout)
        except (grpc.RpcError, OSError, ValueError) as error:
            raise PeerFailed(describe(error)) from error

    def _stub(self, peer: Peer) -> PeerStub:
        with self._lock:
            if peer not in self._stubs:
                self._stubs[peer] = PeerStub(open_channel(peer.address))
            return self._stubs[peer]
