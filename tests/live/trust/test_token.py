"""A token that is missing, replaced, or wanted by whoever listens at a peer's address."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryServicer, DirectoryStub, add_DirectoryServicer_to_server
from kvpool_common.auth.token import NO_TOKEN, NotAllowed, Token
from kvpool_common.serving.rpc import open_channel
from kvpool_sidecar.directory.stream import DirectoryStream, StreamEnded
from tests.live.faults.parts import SIZE, agent_of, keys_of, leased
from tests.live.peer_calls import bearer, lease, relayed, release


class Pool:
    """Each daemon has a token file of its own, as each pod has."""

    def __init__(self, fleet):
        self.fleet, self.files = fleet, [fleet.folder / f"token-{number}" for number in range(3)]
        self.metaserver = fleet.metaserver("--token-file", str(self.files[0]))
        self.source, self.reader = (fleet.sidecar("--token-file", str(file), size=SIZE) for file in self.files[1:])

    def set_token(self, token, files=None):
        for file in files or self.files:
            file.with_suffix(".new").write_text(token)
            file.with_suffix(".new").replace(file)


@pytest.fixture(scope="module")
def _pool():
    with Fleet() as fleet:
        yield Pool(fleet)


@pytest.fixture
def pool(_pool):
    _pool.set_token("old")
    _pool.fleet.wait_ready()
    yield _pool
    print(_pool.source.log(), _pool.reader.log())


@pytest.fixture
def share(pool, attach):
    source, reader = attach(pool.source), attach(pool.reader)

    def share(name):
        keys = keys_of(name, 2)
        eventually(lambda: source.save(keys) == reader.load(keys) == 2, 90)
        return keys

    return share


def join(metaserver, token):
    with open_channel(metaserver.listen) as channel:
        hello = pb.Request(hello=pb.Hello(address="127.0.0.1:1"))
        return next(DirectoryStub(channel).Join(iter([hello]), metadata=bearer(token), timeout=30))


def refusal(call):
    with pytest.raises(grpc.RpcError) as refused:
        call()
    assert refused.value.code() is grpc.StatusCode.UNAUTHENTICATED
    return refused.value.details()


@pytest.mark.parametrize("offered", [None, "old"])
def test_while_the_file_is_missing_only_gets_are_answered_on_loopback_too(pool, attach, offered):
    keys, engine = keys_of("a", 2), attach(pool.source)
    engine.save(keys)
    logged = pool.metaserver.log().count("holds no token")

    for file in pool.files:
        file.unlink()

    assert pool.source.request("POST", "/v1/reset", dict(bearer(offered)))[0] == 401
    assert "--token-file" in refusal(lambda: lease(pool.source, keys, token=offered))
    assert "--token-file" in refusal(lambda: release(pool.source, "any", token=offered))
    assert "--token-file" in refusal(lambda: join(pool.metaserver, offered))
    eventually(lambda: pool.metaserver.get("/v1/members") == [])
    eventually(lambda: "waits for a token" in pool.source.get("/v1/status")["notices"].get("transport", ""))
    assert pool.metaserver.log().count("holds no token") == logged + 1
    assert engine.load(keys) == 2


def test_a_new_token_ends_the_old_ones_leases_and_connections(pool, share):
    keys, agent = share("before"), agent_of(pool.source)
    held = lease(pool.source, keys, token="old")
    assert any(each.raddr for each in agent_of(pool.reader).net_connections("tcp"))

    pool.set_token("new", pool.files[1:2])

    assert not release(pool.source, held.lease, token="new")
    refusal(lambda: lease(pool.source, keys, token="old"))
    eventually(lambda: not agent.is_running())  # and with it every connection that it was given
    pool.set_token("new")
    share("after")


def test_a_new_token_frees_what_the_old_one_leased(pool, share):
    lease(pool.source, share("pinned"), token="old")
    assert leased(pool.source) == 2

    pool.set_token("new")

    eventually(lambda: leased(pool.source) == 0, 8)  # by itself the lease would last for 10 s


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_new_token_ends_the_old_ones_streams_although_they_are_silent(pool, has_joined):
    pool.set_token("old", [copy := pool.fleet.folder / "copy"])
    stream = DirectoryStream(pool.metaserver.listen, Token(copy), on_answer=lambda _: None, on_end=lambda: None)
    with closing(stream):
        if has_joined:
            stream.ask(pb.Request(hello=pb.Hello(address="127.0.0.1:1")), timeout=30)
        assert stream._hello_proof.result(30)  # the metaserver has taken the stream

        pool.set_token("new", pool.files[:1])

        eventually(lambda: stream.ended, 15)  # a silent member is forgotten after 20 s anyway
        eventually(lambda: pool.metaserver.get("/v1/members") == [])


def test_whoever_listens_at_a_peers_address_neither_learns_the_token_nor_is_believed(pool, share, attach):
    offer = lease(pool.source, share("other blocks"), token="old")
    keys, reader = keys_of("wanted", 2), attach(pool.reader)

    with relayed(pool.metaserver, pool.source, offer, keys, token_file=pool.files[0]) as relay:
        eventually(lambda: relay.heartbeat() and reader.load(keys) == 0 and relay.metadata)

    assert not any("old" in str(value) for _, value in relay.metadata)
    assert relay.releases == 0
    assert "its answer does not prove" in pool.reader.log()
    assert release(pool.source, offer.lease, token="old")


class Impostor(DirectoryServicer):
    def __init__(self):
        self.headers, self.requests = [], []

    def Join(self, request_iterator, context):
        self.headers += context.invocation_metadata()
        context.send_initial_metadata([])
        self.requests += request_iterator
        yield pb.Answer()


def test_whoever_listens_at_the_metaservers_address_learns_nothing_that_gets_it_into_the_pool(pool):
    impostor, server, believed = Impostor(), grpc.server(ThreadPoolExecutor(1)), []
    add_DirectoryServicer_to_server(impostor, server)
    address, hello = (
        f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        pb.Request(hello={"address": "127.0.0.1:1"}),
    )
    server.start()

    stream = DirectoryStream(address, Token(pool.files[1]), on_answer=believed.append, on_end=lambda: None)
    with closing(stream), pytest.raises(StreamEnded, match="does not prove the pool's token"):
        stream.ask(hello, timeout=30)
    server.stop(0)

    assert (impostor.requests, believed) == ([], [])
    assert not any("old" in value for _, value in impostor.headers)
    with open_channel(pool.metaserver.listen) as channel:
        refusal(lambda: next(DirectoryStub(channel).Join(iter([hello]), metadata=impostor.headers, timeout=30)))


@pytest.mark.parametrize("content", [b"", b" \n", b"\xff\xfe", "s\N{EURO SIGN}cret".encode(), b"two\nlines"])
def test_a_file_that_comes_to_hold_no_token_lets_nobody_in(tmp_path, content):
    token, loopback = Token(tmp_path / "token"), Address("::1", 1)
    (tmp_path / "token").write_bytes(content)

    with pytest.raises(NotAllowed, match="--token-file"):
        token.required(loopback)


def test_with_no_file_named_only_loopback_is_open():
    assert Token(None).required(Address("127.0.0.1", 1)) == NO_TOKEN
    with pytest.raises(NotAllowed, match="--token-file"):
        Token(None).required(Address("0.0.0.0", 1))
