"""The gate around a plain Python process, which makes the calls that UCX makes."""

import asyncio
import errno
import socket
import subprocess
import sys
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from harness.support import eventually
from kvpool_common.address import Address
from kvpool_sidecar.transport.gate import handshake
from kvpool_sidecar.transport.gate.handshake import Secret
from kvpool_sidecar.transport.gate.listener import MAX_HANDSHAKES
from kvpool_sidecar.transport.gate.thread import Gate

SCRIPT = """
import select, socket, sys
from kvpool_sidecar.transport.gate.seccomp import hand_over_socket_calls

hand_over_socket_calls(socket.socket(fileno=int(sys.argv[1])))
listener = socket.socket(socket.AF_INET6 if ":" in sys.argv[2] else socket.AF_INET)
listener.bind((sys.argv[2], 0))
listener.listen()

def has_caller(seconds):
    return bool(select.select([listener], [], [], seconds)[0])

def accept():
    assert has_caller(30)
    connection, address = listener.accept()
    assert address == connection.getpeername()
    return connection.recv(100)

def send(host, port, data):
    with socket.socket(listener.family) as connection:
        connection.connect((host, port))
        connection.sendall(data)

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except OSError as error:
        print(error.errno, flush=True)
"""


class Agent:
    def __init__(self, stack, host, secret):
        self.secret, self.is_current = secret, True
        ours, theirs = map(stack.enter_context, socket.socketpair())
        self.gate = stack.enter_context(closing(Gate(ours, secret, lambda: self.is_current)))
        command = [sys.executable, "-c", SCRIPT, str(theirs.fileno()), host]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes))
        stack.callback(self.process.kill)
        self.port = Address(*self.run("listener.getsockname()[:2]"))

    def run(self, expression):
        """Return its value, or the number of its error."""
        print(expression, file=self.process.stdin, flush=True)
        return literal_eval(self.process.stdout.readline())

    def send(self, port, data=b"hello"):
        return self.run(f"send({port.host!r}, {port.port}, {data!r})")

    def meet(self, other):
        eventually(lambda: not self.gate.introduce(other.secret.agent, other.gate.ports(), must_answer=True))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(params=["127.0.0.1", "::1"])
def start(request, stack):
    return lambda name, token="s3cret": Agent(stack, request.param, Secret(token, name))


def all_received(connection):
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(1000):
            received += data
    return received


def shake(step, connection, secret):
    connection.setblocking(False)
    result = asyncio.run(step(connection, secret))
    connection.settimeout(30)
    return result


def test_agents_with_the_token_talk_and_see_no_byte_of_the_handshake(start):
    source, reader = start("source"), start("reader")

    reader.meet(source)
    assert not source.run("has_caller(0)")

    assert reader.send(source.port) is None
    assert source.run("accept()") == b"hello"
    assert source.run("listener.accept()") == errno.EAGAIN
    assert source.gate.ports() == [source.port]


def test_the_agent_holds_no_listening_socket(start):
    agent = start("source")

    assert psutil.Process(agent.process.pid).net_connections("tcp") == []
    assert agent.run("socket.socket().listen()") == errno.EACCES


@pytest.mark.parametrize("opening", [b"GET / HTTP/1.1\r\n" * 9, bytes(1 << 12)], ids=["http", "zeros"])
def test_a_stranger_at_the_agents_own_address_gets_no_byte_through(start, opening):
    agent = start("source")

    with socket.create_connection(agent.port, 30, (agent.port.host, 0)) as stranger:
        stranger.sendall(opening)
        assert all_received(stranger) == b""

    assert not agent.run("has_caller(0)")


@pytest.mark.parametrize("secret", [Secret("wrong", "source"), Secret("", "source"), Secret("s3cret", "dead agent")])
def test_another_token_or_a_call_for_another_agent_is_refused(start, secret):
    agent = start("source")

    with socket.create_connection(agent.port, 30) as caller, pytest.raises(ConnectionError):
        shake(handshake.enter, caller, secret)

    assert not agent.run("has_caller(0)")


def test_a_recorded_handshake_does_not_work_again(start):
    agent = start("source")
    with socket.create_connection(agent.port, 30) as member:
        nonces = shake(handshake.knock, member, agent.secret)
    nonce = nonces[: handshake.NONCE_BYTES]

    with socket.create_connection(agent.port, 30) as stranger:
        stranger.sendall(nonce + agent.secret.proof(b"knock", nonce) + agent.secret.proof(b"enter", nonces))
        all_received(stranger)

    assert not agent.run("has_caller(0)")


def test_silent_callers_are_closed_and_keep_no_member_out(start, stack):
    source, reader = start("source"), start("reader")
    silent = [stack.enter_context(socket.create_connection(source.port, 30)) for _ in range(2 * MAX_HANDSHAKES)]

    reader.meet(source)
    assert reader.send(source.port) is None

    assert source.run("accept()") == b"hello"
    assert len(psutil.Process().net_connections("tcp")) < len(silent) + MAX_HANDSHAKES + 64
    assert {all_received(each) for each in silent} == {b""}


def test_the_agent_connects_only_where_a_lease_has_sent_it(start):
    source, reader = start("source"), start("reader")

    assert reader.send(source.port) == errno.ECONNREFUSED
    assert not source.run("has_caller(0)")


def test_whoever_takes_over_a_dead_agents_port_gets_no_byte_of_the_reader(start, stack):
    reader = start("reader")
    family = socket.AF_INET6 if ":" in reader.port.host else socket.AF_INET
    listener = stack.enter_context(socket.create_server((reader.port.host, 0), family=family))
    listener.settimeout(30)
    port, threads = Address(*listener.getsockname()[:2]), stack.enter_context(ThreadPoolExecutor())
    knocked = threads.submit(reader.gate.introduce, "source", [port], must_answer=True)
    with listener.accept()[0] as as_member, pytest.raises(handshake.HandshakeRefused):  # a knock ends half way
        shake(handshake.admit, as_member, Secret("s3cret", "source"))
    knocked.result()

    sent = threads.submit(reader.send, port)
    with listener.accept()[0] as as_stranger:
        as_stranger.sendall(bytes(48))
        assert len(all_received(as_stranger)) == 48  # the knock

    assert sent.result() == errno.ECONNREFUSED


def test_a_knock_at_a_silent_port_says_so(start):
    reader = start("reader")

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OSError, match="does not answer"):
        reader.gate.introduce("source", [Address(*silent.getsockname())], must_answer=True)


def test_nobody_is_admitted_once_the_token_has_changed(start):
    source, reader = start("source"), start("reader")
    reader.meet(source)

    source.is_current = False
    reader.send(source.port)
    assert not source.run("has_caller(0.2)")

    source.is_current, reader.is_current = True, False
    assert reader.send(source.port) == errno.ECONNREFUSED


def test_two_agents_can_connect_to_each_other_at_once(start):
    first, second = start("first"), start("second")
    first.meet(second), second.meet(first)

    with ThreadPoolExecutor() as threads:
        for _ in range(20):
            assert list(threads.map(Agent.send, (first, second), (second.port, first.port))) == [None, None]
            assert first.run("accept()") == second.run("accept()") == b"hello"
