"""Both ends of a read from a peer, joined by plain calls, over a transport that moves no bytes."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from kvpool.protocol import deadlines
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_common.auth.token import Token
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.client import Owners, Peer
from kvpool_sidecar.fetch.source import Destination, Piece
from kvpool_sidecar.peers.client import PeerClient
from kvpool_sidecar.peers.service import PeerService
from kvpool_sidecar.peers.source import PeerSource
from kvpool_sidecar.transport.base import ReadFailed
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import BLOCK_BYTES, SmallPool, ended

PEER = Peer("127.0.0.1:1", "peer", 1)
TOKEN, POOL_ADDRESS = "token", 1 << 40


class FakeTransport:
    def __init__(self):
        self.spans, self.forgotten, self.on_read = [], [], lambda: ended(None)
        self.start_agent("first")

    def start_agent(self, name):
        self.agent = SimpleNamespace(
            name=name, token=TOKEN, metadata=b"", pool_address=POOL_ADDRESS, ports=list, expect_reader=lambda *_: None
        )

    def connect(self, remote):
        pass

    def read(self, remote, spans):
        self.spans.append(spans.T.tolist())
        return self.on_read()

    def forget(self, remote):
        self.forgotten.append(remote.name)


class Pair(PeerClient):
    """The reader's client, and behind it an owner that has blocks 1 and 2."""

    def __init__(self):
        super().__init__(Token(None))
        self.pool, self.theirs, self.ours, self.counters = SmallPool(), FakeTransport(), FakeTransport(), StatCounters()
        self.pool.save(1, 2)
        self.service = PeerService(self.pool, self.theirs, StatCounters(), token=None, address=None, take_over=None)
        directory = SimpleNamespace(owners=lambda wanted: Owners(np.ones((len(wanted), 1), np.uint64), {0: PEER}))
        self.source, self.header = PeerSource(directory, self, self.ours, self.counters), self.pool.header

    def lease(self, peer, wanted, block_bytes, reader):
        return self.service.lease(pb.LeaseRequest(keys=wanted.tobytes(), block_bytes=block_bytes), TOKEN)

    def release(self, peer, lease):
        return self.service.release(lease, TOKEN)

    def read(self, *blocks, seconds=0.0):
        def reserve(count):
            return Destination(np.arange(count), np.arange(count) + 5)

        return self.source.locate(keys(*blocks)).read(0, Piece(keys(*blocks), self.header, reserve, lambda: seconds))


def test_the_leading_blocks_that_the_peer_has_are_read_as_one_span_and_its_lease_ends():
    pair = Pair()

    assert pair.read(1, 2, 3).result(0)

    start = pair.header.data_offset
    assert pair.ours.spans == [[[start + 5 * BLOCK_BYTES, POOL_ADDRESS + start, 2 * BLOCK_BYTES]]]
    assert (pair.pool.usage().leased, pair.pool.usage().counts.local_hits) == (0, 0)


@pytest.mark.parametrize(
    "mishap",
    [
        lambda pair: pair.pool.expire_reads(10**9),
        lambda pair: pair.pool.carve(),
        lambda pair: pair.theirs.start_agent("second"),
        lambda pair: setattr(pair.theirs.agent, "token", "another"),
        lambda pair: ReadFailed("the connection was lost"),
    ],
    ids=["lease expired", "carved again", "agent replaced", "token changed", "READ failed"],
)
def test_a_read_does_not_count_unless_it_succeeded_under_a_lease_that_held(mishap):
    pair = Pair()
    pair.ours.on_read = lambda: ended(mishap(pair))

    assert not pair.read(1).result(0)

    assert (pair.counters[Stat.FAILED_FETCHES], pair.ours.forgotten) == (1, ["first"])
    assert not pair.source.locate(keys(1)).masks.any()
    assert pair.pool.usage().leased == 0


@pytest.mark.parametrize(("fair_seconds", "blamed"), [(0.0, True), (1.0, False)])
def test_a_late_read_ends_only_with_the_transports_and_is_blamed_only_if_it_had_time(fair_seconds, blamed, monkeypatch):
    monkeypatch.setattr(deadlines, "FAIR_READ", fair_seconds)
    pair, reading = Pair(), Future()
    pair.ours.on_read = lambda: reading

    outcome = pair.read(1)
    assert not outcome.done()
    reading.set_result(None)

    assert not outcome.result(0)
    assert pair.unreachable() == ["peer"] * blamed


def test_a_peer_that_has_lost_the_blocks_is_not_blamed_and_counts_as_reachable_again():
    pair = Pair()
    pair.note_failure(PEER, "it was down")

    assert not pair.read(9).result(0)

    assert (pair.ours.spans, pair.unreachable()) == ([], [])


def test_no_lease_is_granted_for_another_block_size_or_while_draining():
    pair = Pair()
    assert not pair.lease(PEER, keys(1), 2 * BLOCK_BYTES, None).slots

    pair.service.drain(0)

    assert not pair.lease(PEER, keys(1), BLOCK_BYTES, None).slots


def test_the_leases_of_a_replaced_agent_end_and_those_of_the_new_one_stay():
    pair = Pair()
    pair.lease(PEER, keys(1, 2), BLOCK_BYTES, None)
    pair.theirs.start_agent("second")
    lease = pair.lease(PEER, keys(1), BLOCK_BYTES, None).lease

    pair.service.end_stale_leases()

    assert pair.pool.usage().leased == 1
    assert pair.release(PEER, lease)
