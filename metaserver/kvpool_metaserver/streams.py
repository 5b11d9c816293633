"""The directory's gRPC streams, all served by one thread.

gRPC's Python server has a thread for each stream, and waking those costs more than the directory's own work. So this
module drives the layer below that server, `cygrpc`, which is private: `pyproject.toml` pins its release.

Invariant: a stream's next request is read only once its last is answered. So a batch has at most one of each stream,
and flow control holds back a sender that runs ahead.
"""

import time
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from kvpool_common.address import Address
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.auth.proofs import CHALLENGE, PROOF, Headers, Proofs, new_nonce, require_bearer
from kvpool_common.auth.token import NotAllowed, Token
from kvpool_common.errors import StartupError
from kvpool_common.serving.rpc import Port, Refusal, parse_caller
from kvpool_metaserver.service import UPKEEP_SECONDS, Arrival

_JOIN = b"/kvpool.v1.Directory/Join"
_MOST_STREAMS = MAX_MEMBERS + 64  # streams that are being replaced count twice
_MOST_EVENTS = 2 * _MOST_STREAMS  # in one batch, or new calls could keep it from ever starting
_NEW_CALL = "new call"  # the tag of that event. That of a request is its stream.
_NO_EVENT = cygrpc.CompletionType.queue_timeout


class StreamServer:
    def __init__(self, address: Address, token: Token) -> None:
        self._token, self._port = token, Port(address, token, most_calls=_MOST_STREAMS)
        self._streams: set[_GrpcStream] = set()
        self._tokens_checked_at = 0.0
        self._events = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(self._port.options), False)
        self._server.register_completion_queue(self._events)
        if not self._server.add_http2_port(str(address).encode()):
            raise StartupError(f"Cannot listen on {address}. Choose another address with --listen.")
        self._server.start()
        self._server.request_call(self._events, self._events, _NEW_CALL)

    def receive(self, *, wait: bool) -> list[Arrival]:
        """Return all that has arrived. With `wait`, wait for the first until it is time for upkeep."""
        self._end_streams_of_old_tokens()
        arrivals: list[Arrival] = []
        deadline = time.time() + UPKEEP_SECONDS if wait else 0
        for _ in range(_MOST_EVENTS):
            event, deadline = self._events.poll(deadline), 0
            if event.completion_type == _NO_EVENT:
                break
            if event.tag is _NEW_CALL:
                self._server.request_call(self._events, self._events, _NEW_CALL)
                self._accept(event)
            elif stream := event.tag:
                arrivals.append((stream, stream.read(event)))
        return arrivals

    def _accept(self, event: Any) -> None:
        call, headers = event.call, dict(event.invocation_metadata)
        try:
            if event.call_details.method != _JOIN:
                raise Refusal(grpc.StatusCode.UNIMPLEMENTED, "This is a metaserver, and it has no such method.")
            caller = parse_caller(call.peer().decode())
            token = self._port.admit(caller, headers)
            if len(self._streams) >= _MOST_STREAMS:
                raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, f"A pool has at most {MAX_MEMBERS} members.")
        except Refusal as refusal:
            _finish(call, refusal.code, str(refusal), cygrpc.SendInitialMetadataOperation((), 0))
        else:
            _GrpcStream(call, caller, headers, token, open_streams=self._streams)

    def _end_streams_of_old_tokens(self) -> None:
        if time.monotonic() - self._tokens_checked_at < UPKEEP_SECONDS:
            return
        self._tokens_checked_at = time.monotonic()
        for token in {stream.token for stream in self._streams}:
            if not self._token.is_still(token):
                for stream in [stream for stream in self._streams if stream.token == token]:
                    stream.hang_up()


class _GrpcStream:
    """A `service.Stream`. Its first request must prove the token over a challenge, since headers can be replayed."""

    def __init__(
        self, call: Any, caller: Address, headers: Headers, token: str, *, open_streams: set["_GrpcStream"]
    ) -> None:
        self.caller, self.token = caller, token
        self._call, self._headers, self._open_streams = call, headers, open_streams
        self._proofs, self._challenge = Proofs.of_caller(headers, token), new_nonce()
        self._is_proven = False
        open_streams.add(self)
        opening = (CHALLENGE, self._challenge), (PROOF, self._proofs.over(b"join", self._challenge.encode()))
        self._send(cygrpc.SendInitialMetadataOperation(opening, 0))

    @property
    def is_open(self) -> bool:
        return self in self._open_streams

    def read(self, event: Any) -> pb.Request | None:
        """Return None if the stream is over."""
        message = event.batch_operations[-1].message()
        if message is None or not event.success:
            self.end(grpc.StatusCode.OK, "")
            return None
        try:
            request = pb.Request.FromString(message)
            if not self._is_proven and not self._proofs.matches(
                request.hello.proof, b"hello", self._challenge.encode()
            ):
                require_bearer(self._headers, self.token)
        except DecodeError:
            self.end(grpc.StatusCode.INTERNAL, "A request is malformed.")
        except NotAllowed as error:
            self.end(grpc.StatusCode.UNAUTHENTICATED, str(error))
        else:
            self._is_proven = True
            return request
        return None

    def answer(self, answer: pb.Answer) -> None:
        self._send(cygrpc.SendMessageOperation(answer.SerializeToString(), 0))

    def end(self, code: grpc.StatusCode, details: str) -> None:
        self._open_streams.discard(self)
        _finish(self._call, code, details)

    def hang_up(self) -> None:
        self._open_streams.discard(self)
        self._call.cancel()

    def _send(self, operation: object) -> None:
        """One event tells both that this has gone and that the next request has come."""
        self._call.start_server_batch((operation, cygrpc.ReceiveMessageOperation(0)), self)


def _finish(call: Any, code: grpc.StatusCode, details: str, *before: object) -> None:
    status = cygrpc.SendStatusFromServerOperation((), code.value[0], details[:500].encode(), 0)
    call.start_server_batch((*before, cygrpc.ReceiveCloseOnServerOperation(0), status), None)
