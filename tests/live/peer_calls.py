"""Take a peer's part: call a sidecar by hand, or join the directory and hand out another's lease."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc

from kvpool_common.api.proto import directory_pb2, peer_pb2
from kvpool_common.api.proto.peer_pb2_grpc import PeerServicer, PeerStub, add_PeerServicer_to_server
from kvpool_common.auth.token import Token
from kvpool_common.serving.rpc import open_channel
from kvpool_sidecar.directory.stream import DirectoryStream
from tests.live.faults.parts import BLOCK


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def lease(sidecar, keys, block_bytes=BLOCK, *, token=None):
    request = peer_pb2.LeaseRequest(keys=keys.tobytes(), block_bytes=block_bytes)
    with open_channel(sidecar.listen) as channel:
        return PeerStub(channel).Lease(request, timeout=30, metadata=bearer(token))


def release(sidecar, name, *, token=None):
    with open_channel(sidecar.listen) as channel:
        return PeerStub(channel).Release(peer_pb2.ReleaseRequest(lease=name), timeout=30, metadata=bearer(token)).held


@contextmanager
def leases_without_a_request(channel):
    """Yield a function that starts a call for a lease, and holds its request back."""
    hang_up, call = threading.Event(), channel.stream_unary("/kvpool.v1.Peer/Lease")

    def unsent_request():
        hang_up.wait()
        yield from ()

    try:
        yield lambda timeout: call.future(unsent_request(), timeout=timeout)
    finally:
        hang_up.set()


class Relay(PeerServicer):
    """A member that hands out a real sidecar's lease late, and passes the release on to that sidecar."""

    def __init__(self, source, answer):
        self._source, self._answer, self.releases = source, answer, 0
        self.heartbeat, self.metadata = None, []

    def Lease(self, request, context):
        self.metadata += context.invocation_metadata()
        return self._answer

    def Release(self, request, context):
        self.releases += 1
        return peer_pb2.ReleaseAnswer(held=release(self._source, request.lease))


@contextmanager
def relayed(metaserver, source, answer, keys, *, group="gated", token_file=None):
    relay, server = Relay(source, answer), grpc.server(ThreadPoolExecutor(2))
    add_PeerServicer_to_server(relay, server)
    hello = directory_pb2.Hello(address=f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", group=group)
    server.start()
    stream = DirectoryStream(metaserver.listen, Token(token_file), on_answer=lambda _: None, on_end=lambda: None)
    with closing(stream):
        stream.ask(directory_pb2.Request(hello=hello, report={"number": 1, "saved": keys.tobytes()}), timeout=30)
        relay.heartbeat = lambda: stream.ask(directory_pb2.Request(), timeout=30)
        yield relay
    server.stop(0)
