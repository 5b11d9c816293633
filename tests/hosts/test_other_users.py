"""With no token, the daemons on loopback serve their own user and root, and no other."""

import asyncio
import http.client
import os
import socket
from contextlib import closing, contextmanager

import grpc
import pytest

import kvpool
from kvpool_cli.local.fleet import Fleet
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.auth.socket_owner import user_at
from kvpool_common.auth.token import NO_TOKEN, NotAllowed
from kvpool_common.serving.rpc import open_channel
from kvpool_sidecar.transport.gate import handshake
from tests.live.faults.parts import SIZE, Engine, keys_of
from tests.live.peer_calls import lease

OTHER = 4242


@contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture(scope="module", params=["127.0.0.1", "[::1]", "localhost"])
def daemons(request):
    with Fleet() as fleet:
        daemons = fleet.metaserver(start=False), None
        move(daemons[0], request.param)
        daemons = daemons[0], fleet.sidecar(size=SIZE, start=False)
        move(daemons[1], request.param)
        fleet.wait_ready()
        yield daemons


def move(daemon, host):
    daemon.listen, daemon.admin = (f"{host}:{Address.parse(each).port}" for each in (daemon.listen, daemon.admin))
    daemon.start()


def test_another_user_can_neither_join_nor_lease(daemons):
    metaserver, sidecar = daemons

    def join():
        with open_channel(metaserver.listen) as channel:
            hello = pb.Request(hello=pb.Hello(address="127.0.0.1:1"))
            next(DirectoryStub(channel).Join(iter([hello]), timeout=30))

    for call in (join, lambda: lease(sidecar, keys_of("a", 2))):
        call()
        with as_user(OTHER), pytest.raises(grpc.RpcError, match="only its own user and root"):
            call()


def test_another_user_can_look_but_not_reset_even_in_the_name_of_a_connection_of_ours(daemons):
    sidecar, keys = daemons[1], keys_of("kept", 2)
    with closing(Engine(sidecar.socket)) as engine, closing(http.client.HTTPConnection(sidecar.admin)) as ours:
        engine.save(keys)
        ours.request("GET", "/healthz")
        borrowed = {"X-Forwarded-For": str(Address(*ours.sock.getsockname()[:2]))}

        with as_user(OTHER):
            assert sidecar.request("GET", "/v1/stats")[0] == 200
            assert [sidecar.request("POST", "/v1/reset", headers)[0] for headers in ({}, borrowed)] == [401, 401]

        assert engine.load(keys) == 2
        assert sidecar.request("POST", "/v1/reset")[0] == 200


def knock(address, secret, *, caller=0):
    with as_user(caller):
        connection = socket.create_connection(address)
    with connection:
        connection.setblocking(False)
        asyncio.run(handshake.knock(connection, secret))


def test_the_gate_turns_away_another_user_who_knows_the_agents_name(daemons):
    sidecar = daemons[1]
    with closing(Engine(sidecar.socket)) as engine:
        engine.save(keys := keys_of("a", 2))
        offer = lease(sidecar, keys)
    port, secret = Address.parse(offer.agent_ports[0]), handshake.Secret(NO_TOKEN, offer.agent)

    knock(port, secret)
    with pytest.raises(ConnectionError):
        knock(port, secret, caller=OTHER)


def test_the_gate_does_not_enter_another_users_listener():
    secret = handshake.Secret(NO_TOKEN, "agent")

    async def meet(caller, accepted):
        await asyncio.gather(handshake.enter(caller, secret), handshake.admit(accepted, secret))

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as caller:
        with as_user(OTHER):
            accepted, _ = listener.accept()
        with accepted:
            caller.setblocking(False)
            accepted.setblocking(False)
            with pytest.raises(NotAllowed):
                asyncio.run(meet(caller, accepted))


def test_a_caller_that_has_closed_its_socket_is_not_taken_for_root():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        here = Address(*listener.getsockname())
        with as_user(OTHER):
            caller = socket.create_connection(here)
        there = Address(*caller.getsockname())
        assert user_at(there, connected_to=here) == OTHER

        caller.close()
        assert user_at(there, connected_to=here) is None
        with socket.create_server(("127.0.0.1", 0)) as roots:
            assert user_at(Address(*roots.getsockname()), connected_to=here) is None


@pytest.mark.parametrize(("named", "trusted"), [("", False), ("4243", False), (" 4242\n", True), ("any", True)])
def test_an_engine_tells_another_user_on_its_socket_nothing_unless_that_user_is_named(
    tmp_path, monkeypatch, caplog, named, trusted
):
    monkeypatch.setenv("KVPOOL_SIDECAR_USER", named)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "socket"))
        with as_user(OTHER):
            listener.listen()

        with kvpool.connect(path, fingerprint="model", block_bytes=64), listener.accept()[0] as accepted:
            assert bool(accepted.recv(1)) == trusted

    assert ("KVPOOL_SIDECAR_USER=4242" in caplog.text) != trusted
