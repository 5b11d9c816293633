"""The other sidecars as a `BlockSource`: the directory names the owners, and the transport reads from them.

A piece takes three steps: lease it at the peer, READ it, and release it.

Invariant: a piece counts as read only if the peer then confirms that its lease held throughout. Otherwise the peer may
have given the slots to other blocks, or another process may have answered the READ.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from kvpool.protocol.keys import Keys, runs
from kvpool.protocol.layout import Header
from kvpool_common.api.proto.peer_pb2 import LeaseAnswer
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.cache.block_pool import Origin
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.client import DirectoryClient, Peer
from kvpool_sidecar.fetch.routes import exclude_owner
from kvpool_sidecar.fetch.source import Destination, Piece
from kvpool_sidecar.peers.client import PeerClient, PeerFailed
from kvpool_sidecar.transport.base import ReadFailed, RemoteAgent, Spans, Transport

_LATER_THREADS = 4


class PeerSource:
    def __init__(
        self, directory: DirectoryClient, peers: PeerClient, transport: Transport, counters: StatCounters
    ) -> None:
        self._directory, self._peers, self._transport, self._counters = directory, peers, transport, counters
        self._later = ThreadPoolExecutor(_LATER_THREADS, "release")  # for calls whose answers nobody waits for

    @property
    def can_read(self) -> bool:
        return self._transport.agent is not None

    def locate(self, keys: Keys) -> "PeerLocations | None":
        owners = self._directory.owners(keys) if self.can_read else None
        if owners is None:
            return None
        memories, disks = owners.masks.copy(), owners.disks
        if disks is not None:  # reading a peer's disk can push the rest of the chain from its memory to that disk
            disks = disks | (memories & np.bitwise_or.reduce(disks))
        if avoided := self._peers.avoided():
            for member, peer in owners.roster.items():
                if peer in avoided:
                    exclude_owner(memories, member)
                    if disks is not None:
                        exclude_owner(disks, member)
        return PeerLocations(self, memories, disks, owners.roster)

    def is_usable(self, peer: Peer) -> bool:
        return not self._peers.is_avoided(peer)

    def read(self, peer: Peer, piece: Piece, *, from_disk: bool = False) -> Future[bool]:
        outcome: Future[bool] = Future()
        try:
            block_bytes = piece.header.block_bytes
            lease = self._peers.lease(peer, piece.keys, block_bytes, self._transport.agent, from_disk=from_disk)
            if lease.slots:
                self._read_leased(peer, lease, piece, outcome)
            else:
                self._peers.note_success(peer)
                outcome.set_result(False)
        except PeerFailed as error:
            self._note_failure(peer, str(error))
            outcome.set_result(False)
        return outcome

    def refresh(self, peer: Peer, keys: Keys, header: Header, *, from_disk: bool) -> None:
        def call() -> None:
            with suppress(PeerFailed):
                if self.is_usable(peer):
                    self._peers.refresh(peer, keys, header.block_bytes, from_disk=from_disk)

        self._later.submit(call)

    def _read_leased(self, peer: Peer, lease: LeaseAnswer, piece: Piece, outcome: Future[bool]) -> None:
        """Raises PeerFailed only when no READ is running."""
        remote = RemoteAgent(lease.agent, lease.agent_metadata, lease.agent_ports)
        try:
            self._transport.connect(remote)
        except (OSError, ValueError) as error:
            self._peers.release(peer, lease.lease)
            raise PeerFailed(str(error)) from error
        destination, failure = piece.reserve(len(lease.slots) // 8), None
        if len(destination.slots):
            reading = self._transport.read(remote, _spans(piece, destination, lease))
            try:
                reading.result(piece.seconds)
            except ReadFailed as error:
                failure = str(error)
            except TimeoutError:
                reading.add_done_callback(lambda _: outcome.set_result(False))
                self._transport.forget(remote)
                self._note_failure(peer, "a READ took too long")
                self._later.submit(self._peers.release, peer, lease.lease)
                return
        if not self._peers.release(peer, lease.lease) and failure is None:
            failure = "it did not confirm that the lease held"
        if failure is not None:
            self._transport.forget(remote)
            raise PeerFailed(failure)
        self._peers.note_success(peer)
        outcome.set_result(True)

    def _note_failure(self, peer: Peer, why: str) -> None:
        self._counters.add(Stat.FAILED_FETCHES)
        self._peers.note_failure(peer, why)


class PeerLocations:
    """The members' memories are the first owners. Their disks follow, in as many words again, if any has a key."""

    def __init__(
        self, source: PeerSource, memories: OwnerMasks, disks: OwnerMasks | None, roster: dict[int, Peer]
    ) -> None:
        self._source, self._roster, self._members = source, roster, 64 * memories.shape[1]
        self.masks = memories if disks is None else np.hstack([memories, disks])
        self.peer_disks = np.zeros(self.masks.shape[1], np.uint64)
        self.peer_disks[memories.shape[1] :] = ~np.uint64(0)

    def identity(self, owner: int) -> tuple[Peer | None, bool]:
        return self._roster.get(owner % self._members), owner >= self._members

    def origin(self, owner: int) -> Origin:
        return Origin.PEER_DISK if owner >= self._members else Origin.PEER

    def is_usable(self, owner: int) -> bool:
        peer = self._roster.get(owner % self._members)
        return peer is not None and self._source.is_usable(peer)

    def read(self, owner: int, piece: Piece) -> Future[bool]:
        return self._source.read(self._roster[owner % self._members], piece, from_disk=owner >= self._members)

    def refresh(self, owner: int, keys: Keys, header: Header) -> None:
        self._source.refresh(self._roster[owner % self._members], keys, header, from_disk=owner >= self._members)


def _spans(piece: Piece, destination: Destination, lease: LeaseAnswer) -> Spans:
    here, there, lengths = runs(destination.slots, np.frombuffer(lease.slots, np.intp)[destination.positions])
    spans = np.stack([here, there, lengths]).astype(np.uint64) * piece.header.block_bytes
    spans += np.array([[piece.header.data_offset], [lease.slot_zero], [0]], np.uint64)
    return spans
