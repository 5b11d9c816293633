"""Past a limit comes a refusal that names it, and no malformed input ends a daemon."""

import random
import socket
import struct
from contextlib import ExitStack, suppress

import grpc
import pytest

from harness.support import eventually
from kvpool.protocol import messages
from kvpool.protocol.keys import KEY_BYTES, MAX_KEYS
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2, peer_pb2
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub
from kvpool_common.serving.rpc import MAX_MESSAGE_BYTES, open_channel
from kvpool_sidecar.engines.server import MAX_CONNECTIONS
from kvpool_sidecar.peers.service import MAX_CALLS
from tests.live.faults.parts import BLOCK, FINGERPRINT, keys_of, leased, raw_connection, replies
from tests.live.peer_calls import leases_without_a_request

KEY = bytes(range(KEY_BYTES))
BAD_KEYS = {
    "too many": (bytes(KEY_BYTES * (MAX_KEYS + 1)), f"the limit is {MAX_KEYS}"),
    "ragged": (KEY + b"x", "16 bytes each"),
    "repeated": (KEY * 2, "twice"),
}
HELLO = directory_pb2.Hello(address="127.0.0.1:1")


@pytest.fixture
def hello(sidecar, attach):
    """A handshake that the sidecar accepts. After the test, the same daemon still serves."""
    daemon, bystander, keys = sidecar.daemon_pid(), attach(sidecar), keys_of("a", 2)
    yield messages.frame(1, messages.Attach(messages.PROTOCOL, "raw", messages.Identity(FINGERPRINT, BLOCK), []))
    eventually(lambda: leased(sidecar) == 0)
    assert bystander.save(keys) == bystander.load(keys) == 2
    assert sidecar.daemon_pid() == daemon


@pytest.fixture
def survivors(pair, metaserver, attach):
    """After the test, the same daemons still share."""
    daemons = [metaserver, *pair]
    pids, (source, reader), keys = [d.daemon_pid() for d in daemons], map(attach, pair), keys_of("a", 2)
    yield daemons
    source.save(keys)
    eventually(lambda: reader.load(keys) == 2)
    assert all(daemon.is_ready() for daemon in daemons)
    assert [daemon.daemon_pid() for daemon in daemons] == pids


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<IQ", messages.MAX_FRAME_BYTES + 1, 1), f"the limit is {messages.MAX_FRAME_BYTES}"),
        (b"GET / HTTP/1.1\r\n\r\n", "the limit is"),
        (struct.pack("<IQ", 3, 1) + b"\xc1\xc1\xc1", "malformed"),
        (struct.pack("<IQ", 5000, 1) + b"\x91" * 5000, "malformed"),
        (messages.frame(1, messages.Locate(KEY)), "attaches"),
        (
            messages.frame(1, messages.Attach(messages.PROTOCOL, "raw", None, [messages.OpenWrite(1, 1, b"odd")])),
            "malformed",
        ),
    ],
    ids=["too long", "http", "not messagepack", "deeply nested", "before the handshake", "ragged slots"],
)
def test_a_malformed_frame_is_refused_and_closes_only_its_connection(sidecar, hello, data, cause):
    with raw_connection(sidecar) as connection:
        connection.sendall(data)
        (refusal,) = replies(connection)

    assert cause in refusal.reason


@pytest.mark.parametrize("bad", BAD_KEYS)
def test_bad_keys_on_the_socket_are_refused_and_the_connection_goes_on(sidecar, hello, bad):
    keys, cause = BAD_KEYS[bad]
    with raw_connection(sidecar) as connection:
        connection.sendall(
            hello + messages.frame(2, messages.Reserve(keys, None)) + messages.frame(3, messages.Locate(KEY))
        )
        _, refusal, found = (reply for _, reply in zip(range(3), replies(connection), strict=False))

    assert cause in refusal.reason
    assert found.present == b"\0"


def test_mangled_calls_end_no_daemon_and_leak_nothing(sidecar, hello):
    chance, keys = random.Random(1), keys_of("mangled", 2).tobytes()
    calls = [
        *(
            messages.Reserve(keys, None),
            messages.Reserve(KEY, messages.Checkpoint("request", 0, 16, 1)),
            messages.Reserve(b"", None),
        ),
        *(
            messages.Commit(2),
            messages.Commit(3),
            messages.Abort(4),
            messages.Release(2, True),
            messages.Release(-1, False),
        ),
        *(
            messages.Load(keys, True),
            messages.Load(b"", False),
            messages.Locate(b""),
            messages.Locate(keys),
            messages.FinishedSending(keys),
        ),
        *(messages.EndClaims("request"), messages.AddStats(2**63, 1), messages.AddStats(-1, -1)),
        *(messages.Flush(), messages.GetPoolInfo(), messages.Reset(), messages.Withdraw(keys)),
    ]
    for _ in range(300):
        data = bytearray(hello + b"".join(messages.frame(chance.randrange(5), c) for c in chance.choices(calls, k=10)))
        data[chance.randrange(len(data))] = chance.randrange(256)
        with raw_connection(sidecar) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            list(replies(connection))

    assert sidecar.metrics_text()
    assert "Traceback" not in sidecar.log()


def test_a_connection_past_the_limit_is_refused_at_once(sidecar, hello):
    rank = messages.frame(1, messages.Attach(messages.PROTOCOL, "raw", None, []))
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):  # the bystander has one
            connection = stack.enter_context(raw_connection(sidecar))
            with suppress(BrokenPipeError):
                connection.sendall(rank)
            reply = next(replies(connection))

    assert f"{MAX_CONNECTIONS} connections" in reply.reason


def test_a_peers_call_past_the_limit_is_refused(survivors):
    with open_channel(survivors[1].listen) as channel, leases_without_a_request(channel) as start_lease:
        calls = [start_lease(timeout=60) for _ in range(MAX_CALLS + 1)]

        refused = eventually(lambda: [call for call in calls if call.done()])

        assert [call.code() for call in refused] == [grpc.StatusCode.RESOURCE_EXHAUSTED]


@pytest.mark.parametrize("bad", BAD_KEYS)
def test_bad_keys_over_grpc_are_refused_with_the_cause(survivors, bad):
    (metaserver, sidecar, _), (keys, cause) = survivors, BAD_KEYS[bad]

    with open_channel(sidecar.listen) as channel, pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        PeerStub(channel).Lease(peer_pb2.LeaseRequest(keys=keys, block_bytes=BLOCK), timeout=30)
    with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        _join(metaserver, directory_pb2.Request(hello=HELLO, report={"number": 1, "saved": keys}))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "not HOST:PORT"),
        ({"hello": {"address": "0.0.0.0:7471"}}, "--advertise"),
        ({"hello": HELLO, "status": "{"}, "malformed"),
        ({"hello": HELLO, "status": " " * 100_000}, "the limit is"),
        ({"hello": HELLO, "report": {"number": 2}}, "Open a new stream"),
    ],
    ids=["no hello", "wildcard", "bad status", "long status", "gap"],
)
def test_a_member_that_breaks_the_protocol_is_told_why(survivors, fields, cause):
    with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        _join(survivors[0], directory_pb2.Request(**fields))


def test_a_grpc_message_that_is_malformed_or_too_large_is_refused(survivors):
    metaserver, sidecar, _ = survivors
    for daemon, method in ((metaserver, "/kvpool.v1.Directory/Join"), (sidecar, "/kvpool.v1.Peer/Lease")):
        with grpc.insecure_channel(daemon.listen, options=[("grpc.enable_http_proxy", 0)]) as channel:
            for message, code in ((b"\xff" * 9, "INTERNAL"), (bytes(MAX_MESSAGE_BYTES + 1), "RESOURCE_EXHAUSTED")):
                with pytest.raises(grpc.RpcError, match=code):
                    list(channel.stream_stream(method)(iter([message]), timeout=60))


def test_garbage_on_the_grpc_and_http_ports_ends_no_daemon(survivors):
    noise = random.Random(1).randbytes(1 << 17)
    openings = (b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"GET / HTTP/1.1\r\nX: ", b"POST /v1/reset HTTP/1.1\r\n")
    for address in (address for daemon in survivors[:2] for address in (daemon.listen, daemon.admin)):
        for opening in openings:
            with socket.create_connection(Address.parse(address), 30) as connection, suppress(ConnectionError):
                connection.sendall(opening + noise)
                assert not connection.recv(1 << 16).startswith(b"HTTP/1.1 2")


def _join(metaserver, request):
    with open_channel(metaserver.listen) as channel:
        return list(DirectoryStub(channel).Join(iter([request]), timeout=30))
