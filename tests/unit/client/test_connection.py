"""Calls over one connection. The test is the sidecar, at the other end of a socket pair, and sets the clock."""

import socket
from contextlib import closing
from types import SimpleNamespace

import pytest

from kvpool.protocol.messages import Commit, Counted, Found, Locate, Progress, frame
from kvpool.session.connection import Connection
from tests.unit.client.fake_engine import FakeClock

PATIENCE = 10


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("kvpool.session.connection.time", SimpleNamespace(monotonic=clock))
    return clock


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with far, closing(Connection(near)) as connection:
        yield connection, far


def start(connection, call_id=1):
    return connection.start(call_id, Commit(5), PATIENCE)


def test_replies_reach_their_calls_in_any_order(ends):
    connection, sidecar = ends
    first, second = start(connection, 1), start(connection, 2)
    assert sidecar.recv(4096) == frame(1, Commit(5)) + frame(2, Commit(5))

    sidecar.sendall(frame(2, Counted(20)))
    assert not connection.settle(first, wait=False)
    sidecar.sendall(frame(1, Counted(10)))

    assert connection.settle(first, wait=True)
    assert (first.reply, second.reply) == (Counted(10), Counted(20))


def test_a_reply_longer_than_one_read_arrives_whole(ends):
    connection, sidecar = ends
    call, reply = start(connection), Found(bytes(70_000))

    sidecar.sendall(frame(1, reply))

    assert connection.settle(call, wait=False)
    assert call.reply == reply


@pytest.mark.parametrize("wait", [False, True])
def test_a_call_is_over_at_its_deadline_and_its_late_reply_is_ignored(ends, clock, wait):
    connection, sidecar = ends
    call = start(connection)
    clock.now = PATIENCE - 1
    assert not connection.settle(call, wait=False)

    clock.now = PATIENCE
    assert connection.settle(call, wait=wait)
    later = start(connection, 2)
    sidecar.sendall(frame(1, Counted(10)) + frame(2, Counted(20)))
    connection.settle(later, wait=False)

    assert (call.reply, later.reply) == (None, Counted(20))


def test_a_caller_that_looks_only_after_its_deadline_still_finds_its_reply(ends, clock):
    connection, sidecar = ends
    call = start(connection)
    sidecar.sendall(frame(1, Counted(10)))
    clock.now = 2 * PATIENCE

    connection.settle(call, wait=True)

    assert call.reply == Counted(10)


def test_progress_starts_the_deadline_of_its_own_call_again(ends, clock):
    connection, sidecar = ends
    moving, stuck = start(connection, 1), start(connection, 2)
    clock.now = 5
    sidecar.sendall(frame(1, Progress()))
    assert not connection.settle(moving, wait=False)

    clock.now = 4 + PATIENCE
    assert (connection.settle(moving, wait=False), connection.settle(stuck, wait=False)) == (False, True)
    clock.now = 5 + PATIENCE
    assert connection.settle(moving, wait=False)


def test_a_malformed_frame_ends_every_call_and_the_sidecar_sees_the_cut(ends):
    connection, sidecar = ends
    calls = [start(connection, 1), start(connection, 2)]
    sidecar.recv(4096)

    sidecar.sendall(frame(1, Commit(5)) + frame(2, Counted(20)))

    assert [(connection.settle(call, wait=False), call.reply) for call in calls] == [(True, None)] * 2
    assert sidecar.recv(1, socket.MSG_DONTWAIT) == b""


def test_a_sidecar_that_hangs_up_within_a_reply_ends_the_call(ends):
    connection, sidecar = ends
    call = start(connection)
    sidecar.sendall(frame(1, Counted(10))[:-1])
    assert not connection.settle(call, wait=False)
    assert connection.lasts(0)

    sidecar.shutdown(socket.SHUT_WR)

    assert not connection.lasts(0)
    assert connection.settle(call, wait=False)
    assert (call.reply, connection.broken) == (None, True)


def test_sending_to_a_sidecar_that_has_gone_cuts_the_connection_and_does_not_raise(ends):
    connection, sidecar = ends
    sidecar.close()

    start(connection)

    assert connection.broken


def test_a_frame_that_is_half_sent_at_its_deadline_cuts_the_connection(ends):
    connection, sidecar = ends
    more_than_fits = 2 * sidecar.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)

    connection.send(0, Locate(bytes(more_than_fits)), patience=0)

    assert connection.broken
