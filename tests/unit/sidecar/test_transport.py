"""The daemon's side of the NIXL agent. The test plays the agent's process."""

import os
import socket
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.support import eventually
from kvpool.protocol.messages import FrameReader, frame
from kvpool_common.address import Address
from kvpool_common.auth.token import Token
from kvpool_sidecar.transport.agent_health import SOUND_AFTER_SECONDS, AgentEnded, AgentExited, AgentHealth, GateFailed
from kvpool_sidecar.transport.agent_messages import Ended, Read, Started
from kvpool_sidecar.transport.base import ReadFailed, RemoteAgent
from kvpool_sidecar.transport.nixl import NixlTransport
from kvpool_sidecar.transport.shares import after_all, share_out
from tests.unit.sidecar.pools import PATIENCE, Inbox

REMOTE, SPANS = RemoteAgent("theirs", b"metadata", []), np.arange(3, dtype=np.uint64).reshape(3, 1)


class AgentProcess:
    def __init__(self, channel_fd):
        self.channel, self.status = socket.socket(fileno=os.dup(channel_fd)), None
        self.killed, self.may_die = threading.Event(), threading.Event()

    def next_read(self):
        [(call, read)] = FrameReader(Read).feed(self.channel.recv(1 << 16))
        assert read == Read("theirs", b"metadata", SPANS.tobytes())
        return call

    def poll(self):
        return self.status

    def send_signal(self, number):
        pass

    def kill(self):
        self.killed.set()

    def wait(self):
        self.may_die.wait(PATIENCE)
        self.status = -9


class NoMoreAgents(BaseException):
    pass


@pytest.fixture
def running(monkeypatch):
    spawned, here = Inbox(), Address("127.0.0.1", 1)

    def spawn(command, *, pass_fds, **options):
        monkeypatch.setattr(subprocess, "Popen", refuse)
        spawned(process := AgentProcess(pass_fds[1]))
        return process

    def refuse(*arguments, **options):
        raise NoMoreAgents

    def run():
        with pytest.raises(NoMoreAgents):
            transport.run()

    monkeypatch.setattr(subprocess, "Popen", spawn)
    monkeypatch.setattr("kvpool_sidecar.transport.nixl._SILENT_TICKS", 1000)  # this agent sends no heartbeat
    settings = SimpleNamespace(open_nixl=True, listen=here, advertised=here)
    transport = NixlTransport(settings, SimpleNamespace(fd=-1, size=1 << 20), Token(None))
    assert isinstance(transport.read(REMOTE, SPANS).exception(0), ReadFailed)
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    process = spawned.next()
    process.channel.sendall(frame(0, Started(b"ours", 4096, "tcp")))
    eventually(lambda: transport.agent)
    yield transport, process
    process.channel.close()
    process.may_die.set()
    thread.join(PATIENCE)


def test_each_read_ends_as_the_agent_says_in_any_order(running):
    transport, process = running
    first, first_call = transport.read(REMOTE, SPANS), process.next_read()
    second, second_call = transport.read(REMOTE, SPANS), process.next_read()

    process.channel.sendall(frame(second_call, Ended("the connection was lost")))
    assert "was lost" in str(second.exception(PATIENCE))
    assert not first.done()
    process.channel.sendall(frame(first_call, Ended(None)))

    assert first.exception(PATIENCE) is None


def test_a_read_of_an_agent_that_is_replaced_ends_only_once_its_process_is_dead(running):
    transport, process = running
    reading = transport.read(REMOTE, SPANS)

    process.channel.close()
    assert process.killed.wait(PATIENCE)
    assert not reading.done()
    process.may_die.set()

    assert "was replaced" in str(reading.exception(PATIENCE))
    assert transport.agent is None


@given(st.lists(st.integers(1, 3 << 20), min_size=1, max_size=9), st.integers(1, 4))
def test_shares_cover_each_byte_of_a_read_once_and_are_even(lengths, most):
    starts = np.arange(len(lengths)) << 22
    spans = np.array([starts, starts[::-1] + (1 << 47), lengths], np.uint64)

    shares = share_out(spans, most)

    joined = []
    for here, there, length in np.hstack(shares).T.tolist():
        if joined and (here, there) == (joined[-1][0] + joined[-1][2], joined[-1][1] + joined[-1][2]):
            joined[-1][2] += length
        else:
            joined.append([here, there, length])
    assert joined == spans.T.tolist()
    assert {share.dtype for share in shares} == {spans.dtype}
    assert len(shares) == max(1, min(most, sum(lengths) >> 20))
    assert np.ptp([share[2].sum() for share in shares]) <= 1


def test_a_read_whose_share_has_failed_ends_only_with_its_last_share():
    ends = []
    on_share_end = after_all(3, ends.append)

    on_share_end(None), on_share_end("lost")
    assert not ends
    on_share_end(None)

    assert ends == ["lost"]


def end_after(health, seconds, why):
    health.note_start("tcp", now=0)
    return health.note_end(why, now=seconds)


def test_an_agent_that_the_daemon_replaces_is_no_trouble_however_often():
    health = AgentHealth(gated=True)

    assert [end_after(health, 1, AgentEnded("the token has changed")) for _ in range(9)] == [0] * 9
    assert health.trouble is None


def test_an_agent_that_keeps_exiting_early_is_trouble_until_one_has_lasted():
    health = AgentHealth(gated=True)
    assert [end_after(health, 1, AgentExited()) for _ in range(6)] == [0, 0, 9, 16, 25, 30]

    health.note_start("tcp", now=0)
    health.note_running(now=1)
    assert "keeps exiting" in health.trouble
    health.note_running(now=SOUND_AFTER_SECONDS)

    assert health.trouble is None


@pytest.mark.parametrize(
    ("why", "cure"), [(GateFailed("EPERM"), "KVPOOL_OPEN_NIXL"), (AgentEnded("no device"), "UCX_")]
)
def test_an_agent_that_cannot_start_is_trouble_at_once_and_until_one_does(why, cure):
    health = AgentHealth(gated=True)

    assert health.note_end(why, now=0) == 1
    assert str(why) in health.trouble
    assert cure in health.trouble

    health.note_start("tcp", now=1)
    assert health.trouble is None
