"""What a session answers without a sidecar, and what it tells the next one. The test attaches it, with no thread."""

import socket

import numpy as np
import pytest

from kvpool.protocol import messages
from kvpool.protocol.bypass import Bypass
from kvpool.protocol.key_table import KeyTable
from kvpool.protocol.keys import MAX_KEYS
from kvpool.session.bypass_counts import BypassCounts
from kvpool.session.connection import Connection
from kvpool.session.dropped_saves import DroppedSaves
from kvpool.session.session import Session
from tests.unit.client.fake_engine import IDENTITY

KEYS = np.arange(6, dtype=np.uint64).reshape(3, 2)
POOL_ID, SLOTS = 7, np.array([2], np.intp).tobytes()
GRANTED = messages.Granted(POOL_ID, 1, SLOTS, generations=bytes(8), new=bytes(8))
POOL_INFO = messages.PoolInfo("keeper", sharing=True)


def index_of(keys):
    index = KeyTable(keys)
    index.add(np.arange(len(keys)))
    return index


class AnsweredConnection(Connection):
    """Its sidecar answers before `send` returns, so no call has to wait. It hangs up on a request of `dies_on`."""

    def __init__(self, dies_on):
        near, self.far = socket.socketpair()
        super().__init__(near)
        self.replies = {messages.GetPoolInfo: POOL_INFO, messages.Reserve: GRANTED, messages.Load: GRANTED}
        self.dies_on, self.received = dies_on, []

    def send(self, call_id, request, patience):
        if self.broken:
            return
        if isinstance(request, self.dies_on):
            self.far.close()
            return
        self.received.append(request)
        if reply := self.replies.get(type(request)):
            self.far.sendall(messages.frame(call_id, reply))


class ManualAttachment:
    """An `Attachment` whose steps the test takes. The pool has the first of `KEYS`."""

    def __init__(self, socket_path, *, introduce, probe, on_mapping):
        self.introduce, self.probe = introduce, probe
        self.index, self.mapping, self._connection = index_of(KEYS[:1]), None, None

    @property
    def connection(self):
        return self._connection if self._connection and not self._connection.broken else None

    def start(self):
        self.attach()

    def attach(self, *, dies_on=()):
        """Return the requests that a new sidecar gets before the connection is used, other than the probe's own."""
        self.close()
        connection = AnsweredConnection(dies_on)
        self.probe(connection)
        self._connection = connection
        return [request for request in connection.received if request != messages.GetPoolInfo()]

    def close(self):
        if self._connection:
            self._connection.close()
            self._connection.far.close()


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr("kvpool.session.session.Attachment", ManualAttachment)
    session = Session("unused", engine="engine", identity=IDENTITY, deadline=0)
    yield session
    session.close()


def test_after_a_missed_deadline_a_session_answers_as_an_empty_pool(session):
    grant = session.reserve(KEYS)
    assert (session.lookup(KEYS).tolist(), session.pool_info) == ([True, False, False], POOL_INFO)
    session.attachment.connection.replies.clear()

    assert session.lease_for_read(KEYS) is None

    assert session.attachment.connection is None
    assert session.pool_info == messages.PoolInfo()
    assert session.lookup(KEYS).tolist() == session.locate(KEYS).result().found.tolist() == [False] * 3
    assert session.fetch(KEYS).done()
    assert (session.lease_for_read(KEYS), session.fetch(KEYS).result(), session.reserve(KEYS)) == (None, None, None)
    assert (session.commit(grant), session.barrier(), session.sync_directory()) == (0, False, False)


@pytest.mark.parametrize("end", [Session.commit, Session.start_commit, Session.commit_soon, Session.abort])
def test_the_next_handshake_lists_the_writes_that_are_still_open(session, end):
    ended, still_open = session.reserve(KEYS[:1]), session.reserve(KEYS[1:])
    session.attachment.close()

    end(session, ended)

    assert session.attachment.introduce().open_writes == [messages.OpenWrite(still_open.lease, POOL_ID, SLOTS)]


def test_a_write_that_ends_during_the_handshake_is_aborted_on_the_new_connection(session):
    ended, _ = session.reserve(KEYS[:1]), session.reserve(KEYS[1:])
    session.attachment.close()
    session.attachment.introduce()

    session.commit_soon(ended)

    assert session.attachment.attach() == [messages.Abort(ended.lease)]


def test_slots_are_not_used_if_the_connection_broke_as_they_were_granted(session, monkeypatch):
    connection = session.attachment.connection
    settle = connection.settle

    def settle_and_break(call, *, wait):
        settle(call, wait=wait)
        connection.cut()

    monkeypatch.setattr(connection, "settle", settle_and_break)

    assert session.reserve(KEYS) is None
    assert session.attachment.introduce().open_writes == []


def test_a_cancelled_fetch_releases_its_lease(session):
    lease = session.new_lease()

    session.fetch(KEYS, lease=lease).cancel()

    assert session.attachment.connection.received[-1] == messages.Release(lease, hit=False)


def test_a_reset_that_was_confirmed_is_not_made_again(session):
    session.reset()

    assert messages.Reset() in session.attachment.connection.received
    assert session.attachment.attach() == []


def test_a_reset_is_sent_to_each_new_sidecar_until_one_confirms_it(session):
    session.attachment.connection.dies_on = messages.GetPoolInfo

    session.reset()

    assert session.attachment.attach(dies_on=messages.GetPoolInfo) == [messages.Reset()]
    assert session.attachment.attach() == [messages.Reset()]
    assert session.attachment.attach() == []


def test_a_connection_that_comes_up_during_a_reset_serves_no_block_until_it_has_made_the_reset(session, monkeypatch):
    connection, looks = session.attachment.connection, iter([None])
    monkeypatch.setattr(ManualAttachment, "connection", property(lambda self: next(looks, connection)))

    session.reset()

    assert session.lookup(KEYS).tolist() == session.locate(KEYS).result().found.tolist() == [False] * 3
    assert (session.lease_for_read(KEYS), session.fetch(KEYS).result()) == (None, None)
    session.attachment.probe(connection)
    assert connection.received[-2:] == [messages.Reset(), messages.GetPoolInfo()]
    assert session.lease_for_read(KEYS) is not None


def test_the_next_sidecar_is_told_once_of_each_dropped_block_that_its_pool_lacks(session):
    session.attachment.close()

    session.note_dropped(KEYS)
    session.note_dropped(KEYS[1:])

    assert session.attachment.attach() == [messages.AddStats(0, 0, dropped=2)]
    assert session.attachment.attach() == []


def test_the_next_sidecar_is_told_once_of_the_requests_that_bypassed_the_pool(monkeypatch):
    monkeypatch.setattr("kvpool.session.session.Attachment", ManualAttachment)
    bypassed = BypassCounts()
    session = Session("unused", engine="engine", identity=IDENTITY, deadline=0, bypassed=bypassed)
    session.attachment.close()

    for cause in (Bypass.SIDECAR_AWAY, Bypass.LORA_CHANGED, Bypass.SIDECAR_AWAY):
        bypassed.add(cause)

    assert session.attachment.attach() == [messages.AddStats(0, 0, bypassed={"sidecar_away": 2, "lora_changed": 1})]
    assert session.attachment.attach() == []
    session.close()


def test_dropped_blocks_past_the_limit_count_unchecked():
    dropped, index = DroppedSaves(), index_of(KEYS)
    dropped.add(KEYS[:1])
    absent = np.arange(KEYS.size, KEYS.size + 2 * (MAX_KEYS - 2), dtype=np.uint64).reshape(-1, 2)
    dropped.add(absent)

    dropped.add(KEYS)  # of which one finds room
    assert dropped.take(index) == len(absent) + 2

    dropped.add(KEYS)
    assert dropped.take(index) == 0


def test_each_new_sidecar_hears_that_peers_are_slow_while_they_are(session):
    session.note_peers_slow(True)
    assert session.attachment.attach() == [messages.PeersAreSlow(True)]

    session.note_peers_slow(False)

    assert session.attachment.connection.received[-1] == messages.PeersAreSlow(False)
    assert session.attachment.attach() == []
