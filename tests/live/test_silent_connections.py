"""Connections that say nothing, or not enough, are closed, and keep neither a probe nor a member out."""

import resource
import select
import socket
import subprocess
import threading
from collections import deque
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
import psutil
import pytest

from harness.support import eventually
from kvpool.protocol import messages
from kvpool_cli.local.fleet import Fleet
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2, peer_pb2
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub
from kvpool_common.descriptors import raise_descriptor_limit
from kvpool_common.serving import http_server
from kvpool_common.serving.rpc import open_channel
from kvpool_sidecar.peers.service import MAX_CALLS
from tests.live.faults.parts import SIZE, Engine, frozen, keys_of
from tests.live.peer_calls import bearer, leases_without_a_request

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
HTTP_OPENINGS = {
    "silent": b"",
    "half a request": REQUEST[:-2],
    "half a body": b"POST /v1/reset HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\nx",
    "kept alive": REQUEST,
    "never reads": REQUEST * 1000,
}
HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0" + b"\0\0\0\4\1\0\0\0\0"  # with its settings
FEW_DESCRIPTORS = 128


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("token") / "token"
    path.write_text("secret")
    return path


@pytest.fixture(scope="module")
def daemons(token_file):
    raise_descriptor_limit()
    with Fleet() as fleet:
        daemons = fleet.metaserver("--token-file", token_file), fleet.sidecar("--token-file", token_file, size=SIZE)
        fleet.wait_ready()
        yield daemons
        assert not any("Traceback" in daemon.log() for daemon in daemons)


def connect(address, opening=b""):
    connection = socket.create_connection(Address.parse(address), 60)
    with suppress(ConnectionError):
        connection.sendall(opening)
    return connection


def is_closed(connection):
    """Without reading, which would help the server along."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


@contextmanager
def crowd(address, openings, size):
    """Hold `size` connections, and keep replacing the oldest."""
    held, stop = deque(connect(address, openings[n % len(openings)]) for n in range(size)), threading.Event()

    def renew():
        while not stop.wait(0.01):
            for opening in openings:
                held.popleft().close()
                held.append(connect(address, opening))

    renewing = threading.Thread(target=renew)
    renewing.start()
    try:
        yield
        assert renewing.is_alive()
    finally:
        stop.set()
        renewing.join()
        for connection in held:
            connection.close()


def join(metaserver, token_file):
    hello = directory_pb2.Request(hello=directory_pb2.Hello(address="127.0.0.1:1"))
    with open_channel(metaserver.listen) as channel, suppress(grpc.RpcError):
        return list(DirectoryStub(channel).Join(iter([hello]), metadata=bearer(token_file.read_text()), timeout=5))
    return None


def release(channel, token_file):
    request = peer_pb2.ReleaseRequest(lease="none")
    return PeerStub(channel).Release(request, metadata=bearer(token_file.read_text()), timeout=30)


def test_every_port_closes_a_connection_that_is_silent_or_sends_a_byte_now_and_then(daemons):
    with ExitStack() as stack:
        silent, dripping = {}, {}
        for name, daemon in zip(("metaserver", "sidecar"), daemons, strict=True):
            silent |= {f"{name}, {kind}": connect(daemon.admin, opening) for kind, opening in HTTP_OPENINGS.items()}
            silent[f"{name}, gRPC"] = connect(daemon.listen)
            dripping[f"{name}, slow header"] = connect(daemon.admin, REQUEST[:-2] + b"X: ")
            dripping[f"{name}, slow body"] = connect(daemon.admin, HTTP_OPENINGS["half a body"])
        for connections in (silent, dripping):
            connections[f"engine {len(connections)}"] = engine = socket.socket(socket.AF_UNIX)
            engine.connect(daemons[1].socket)
            engine.sendall(messages.frame(1, messages.Locate(bytes(1 << 20)))[:100])
        still_open = {name: stack.enter_context(connection) for name, connection in (silent | dripping).items()}

        def all_closed():
            for connection in dripping.values():
                with suppress(ConnectionError):
                    connection.send(b"x")
            for name in [name for name, connection in still_open.items() if is_closed(connection)]:
                del still_open[name]
            return not still_open

        with suppress(AssertionError):
            eventually(all_closed, 60)
        assert not list(still_open)


@pytest.mark.parametrize("which", [0, 1], ids=["metaserver", "sidecar"])
def test_a_probe_is_answered_in_a_crowd(daemons, which):
    daemon = daemons[which]
    process = psutil.Process(daemon.daemon_pid())
    before = process.num_fds()

    with crowd(daemon.admin, list(HTTP_OPENINGS.values()), 4 * http_server.MAX_CONNECTIONS):
        assert [daemon.request("GET", route)[0] for route in ("/healthz", "/readyz") * 10] == [200] * 20
        assert process.num_fds() < before + 2 * http_server.MAX_CONNECTIONS


def test_a_probe_does_not_wait_for_a_long_queue_to_be_served(daemons):
    metaserver = daemons[0]
    with ExitStack() as stack:
        with frozen(metaserver.pid):
            queued = [stack.enter_context(connect(metaserver.admin, REQUEST)) for _ in range(2)]
            probe = stack.enter_context(connect(metaserver.admin, REQUEST.replace(b"/", b"/healthz", 1)))
            for _ in range(http_server.MAX_CONNECTIONS + 8):
                stack.enter_context(connect(metaserver.admin, b"G"))

        assert probe.recv(1 << 16).startswith(b"HTTP/1.1 200")
        for connection in queued:
            with pytest.raises(ConnectionResetError):
                connection.recv(1)


def test_a_crowd_from_one_host_does_not_close_the_connection_of_another(daemons):
    address = Address.parse(daemons[0].admin)
    with socket.create_connection(address, 60, source_address=("127.0.0.2", 0)) as probe, ExitStack() as stack:
        probe.sendall(REQUEST[:-2])
        assert daemons[0].is_ready()  # by now it has been accepted
        others = [stack.enter_context(connect(str(address), b"G")) for _ in range(http_server.MAX_CONNECTIONS)]
        eventually(lambda: any(map(is_closed, others)))
        assert daemons[0].is_ready()

        probe.sendall(REQUEST[-2:])

        assert probe.recv(1 << 16).startswith(b"HTTP/1.1 200")


def test_calls_without_the_token_or_a_message_take_no_slot_from_a_peer(daemons, token_file):
    with open_channel(daemons[1].listen) as channel, leases_without_a_request(channel) as start_lease:
        for _ in range(MAX_CALLS + 1):
            assert start_lease(timeout=30).code() == grpc.StatusCode.UNAUTHENTICATED

        assert not release(channel, token_file).held


def test_strangers_on_every_port_leave_descriptors_for_members_and_probes(fleet, token_file, monkeypatch):
    popen = subprocess.Popen
    limited = ["sh", "-c", f'ulimit -n {FEW_DESCRIPTORS} && exec "$@"', "sh"]
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", lambda command, **options: popen([*limited, *command], **options))
        metaserver = fleet.metaserver("--token-file", token_file)
        sidecar = fleet.sidecar("--token-file", token_file, size=SIZE)
    fleet.wait_ready()

    with ExitStack() as stack:
        for daemon in (metaserver, sidecar):
            stack.enter_context(crowd(daemon.admin, [b"G"], 2 * FEW_DESCRIPTORS))
            for opening in (b"", REQUEST, HTTP2_OPENING[:9], HTTP2_OPENING) * FEW_DESCRIPTORS:
                stack.enter_context(connect(daemon.listen, opening))

        assert metaserver.request("GET", "/healthz")[0] == sidecar.request("GET", "/healthz")[0] == 200
        eventually(lambda: join(metaserver, token_file), 20)
        engine = stack.enter_context(closing(Engine(sidecar.socket)))
        assert engine.save(keys_of("a", 2)) == 2

    assert "Out of file descriptors" not in metaserver.log() + sidecar.log()
    assert metaserver.log().count("Member 'sidecar-0'") == 1  # it joined, and stayed


def test_a_daemon_that_is_out_of_descriptors_says_so_once_and_recovers(fleet):
    sidecar = fleet.sidecar(size=SIZE)
    fleet.wait_ready()
    daemon, logged = psutil.Process(sidecar.daemon_pid()), len(sidecar.log())
    limits = daemon.rlimit(resource.RLIMIT_NOFILE)

    daemon.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with connect(sidecar.admin, REQUEST) as waiting, connect(sidecar.listen), closing(Engine(sidecar.socket)) as engine:
        eventually(lambda: "Out of file descriptors" in sidecar.log())
        assert not select.select([waiting], [], [], 1)[0]  # time for more lines, were there any
        lines = sidecar.log()[logged:].splitlines()
        daemon.rlimit(resource.RLIMIT_NOFILE, limits)

        assert len(lines) == 1
        assert waiting.recv(1 << 16).startswith(b"HTTP/1.1 200")
        assert engine.save(keys_of("a", 2)) == 2
    assert sidecar.daemon_pid() == daemon.pid
