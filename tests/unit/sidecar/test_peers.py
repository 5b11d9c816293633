"""Both ends of a read from a peer, joined by plain calls, over a transport that moves no bytes."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from harness.support import eventually
from kvpool.protocol import deadlines
from kvpool_common.api.proto import peer_pb2 as pb
from kvpool_common.auth.token import Token
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.client import Owners, Peer
from kvpool_sidecar.fetch.chain import FetchRequest
from kvpool_sidecar.fetch.fetcher import Fetcher
from kvpool_sidecar.fetch.source import Destination, Piece
from kvpool_sidecar.peers import client
from kvpool_sidecar.peers.client import PeerClient
from kvpool_sidecar.peers.service import PeerService
from kvpool_sidecar.peers.source import PeerSource
from kvpool_sidecar.transport.base import ReadFailed
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import BLOCK_BYTES, Inbox, SmallPool, ended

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
        self.service = PeerService(
            self.pool, self.theirs, StatCounters(), token=None, address=None, take_over=None, disk=None
        )
        self.directory = SimpleNamespace(owners=lambda wanted: Owners(np.ones((len(wanted), 1), np.uint64), {0: PEER}))
        self.source, self.header = PeerSource(self.directory, self, self.ours, self.counters), self.pool.header

    def lease(self, peer, wanted, block_bytes, reader, from_disk=False):
        return self.service.lease(pb.LeaseRequest(keys=wanted.tobytes(), block_bytes=block_bytes), TOKEN)

    def release(self, peer, lease):
        return self.service.release(lease, TOKEN)

    def read(self, *blocks):
        def reserve(count):
            return Destination(np.arange(count), np.arange(count) + 5)

        return self.source.locate(keys(*blocks)).read(0, Piece(keys(*blocks), self.header, reserve, 0.0))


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


def test_a_late_read_is_a_failure_whose_lease_ends_at_once_and_whose_outcome_waits_for_the_transport():
    pair, reading = Pair(), Future()
    pair.ours.on_read = lambda: reading

    outcome = pair.read(1)
    eventually(lambda: not pair.pool.usage().leased)
    assert not outcome.done()
    reading.set_result(None)

    assert not outcome.result(0)
    assert (pair.counters[Stat.FAILED_FETCHES], pair.avoided()) == (1, {PEER})


def test_a_peer_is_shown_as_unreachable_only_if_the_next_try_fails_too(monkeypatch):
    clock, pair = SimpleNamespace(monotonic=lambda: now), Pair()
    monkeypatch.setattr(client, "time", clock)

    shown = []
    for now in (0, 0.1, deadlines.AVOID_PEER + 0.1):  # noqa: B007 (the clock reads it)
        pair.note_failure(PEER, "it is down")
        shown.append(pair.unreachable())
    now += 60

    assert [*shown, pair.unreachable()] == [[], [], ["peer"], []]


def test_a_peer_that_has_lost_the_blocks_is_not_blamed_and_counts_as_reachable_again(monkeypatch):
    monkeypatch.setattr(deadlines, "AVOID_PEER", 0)
    pair = Pair()
    pair.note_failure(PEER, "it was down")
    assert pair.unreachable() == ["peer"]

    assert not pair.read(9).result(0)

    assert (pair.ours.spans, pair.unreachable()) == ([], [])


def test_after_a_refresh_the_owner_evicts_a_chains_tail_before_its_head():
    pair = Pair()
    pair.read(1), pair.read(2)
    answers = Inbox()
    pair._call_lease = lambda peer, request: answers(pair.service.lease(request, TOKEN))

    pair.source.locate(keys(1)).refresh(0, keys(1, 2), pair.header)

    assert (answers.next(), pair.pool.usage().leased) == (pb.LeaseAnswer(), 0)
    pair.pool.save(*range(10, 17))
    assert pair.pool.resident & {1, 2} == {1}


def test_a_lookup_and_its_fetch_cross_the_network_three_times_until_the_first_byte():
    pair, pool, done = Pair(), SmallPool(), Inbox()
    calls = mock.Mock()
    for name, part in {"owners": pair.directory, "lease": pair, "read": pair.ours, "release": pair}.items():
        calls.attach_mock(mock.Mock(wraps=getattr(part, name)), name)
        setattr(part, name, getattr(calls, name))
    fetcher = Fetcher(pool, pair.source, pair.counters)

    fetcher.locate(keys(1, 2), np.zeros(2, bool), then=done)
    assert done.next()[0].all()
    fetcher.fetch(FetchRequest(pool.header.pool_id, keys(1, 2), lambda arrived: None), then=done)
    done.next()

    assert [name for name, *_ in calls.mock_calls] == ["owners", "lease", "read", "release"]
    assert pool.resident == {1, 2}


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
