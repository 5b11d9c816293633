"""gRPC servers and channels, with kvpool's limits."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

import grpc

from kvpool_common.address import Address
from kvpool_common.auth.proofs import Headers, check_opening
from kvpool_common.auth.token import NotAllowed, Token
from kvpool_common.descriptors import descriptor_limit, note_if_shortage
from kvpool_common.serving.listening import listen_on
from kvpool_common.serving.strangers import Strangers

MAX_MESSAGE_BYTES = 48 << 20  # the owners of a call's most keys, among a pool's most members, take 32 MiB
MAX_CONNECTIONS = 4096
HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 60  # without a call. A peer's channel connects again by itself.

_FEWEST_STRANGERS = 512

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A fixed window. Probing for the best one adds a ping and its answer to nearly every message of a quiet stream.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
]


class Refusal(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Port:
    """A daemon's gRPC port: its limits, and who may call."""

    def __init__(self, address: Address, token: Token, *, most_calls: int) -> None:
        listen_on(address, flag="--listen").close()  # gRPC would not say why it cannot listen
        self._address, self._token = address, token
        most_connections = min(MAX_CONNECTIONS, descriptor_limit() // 2)  # the probes need some too
        # Members count as strangers until their first call, and all may connect at once.
        self._strangers = Strangers(address.port, most=min(max(most_calls, _FEWEST_STRANGERS), most_connections // 2))
        self._strangers.start()
        self.options = [
            *_OPTIONS,
            ("grpc.so_reuseport", 0),
            ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
            ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
            ("grpc.max_allowed_incoming_connections", most_connections),
        ]

    def admit(self, caller: Address, headers: Headers) -> str:
        """Return the token that the call stands on. Raises Refusal."""
        try:
            token = self._token.required_of(caller, self._address)
            check_opening(headers, token)
        except NotAllowed as error:
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, str(error)) from error
        except OSError as error:
            note_if_shortage(error)
            details = f"This daemon cannot check its callers: {error.strerror}."
            raise Refusal(grpc.StatusCode.UNAVAILABLE, details) from error
        self._strangers.welcome(caller)
        return token


def parse_caller(peer: str) -> Address:
    """Raises Refusal if gRPC knows no address, which can happen when the caller has just hung up."""
    try:
        return Address.parse(unquote(peer).partition(":")[2])
    except ValueError:
        raise Refusal(grpc.StatusCode.UNAVAILABLE, "This connection has no address. Connect again.") from None


def rpc_server(address: Address, token: Token, *, most_calls: int) -> grpc.Server:
    port = Port(address, token, most_calls=most_calls)
    server = grpc.server(
        ThreadPoolExecutor(most_calls, "grpc"),
        interceptors=[_AdmitFirst(port)],
        options=port.options,
        maximum_concurrent_rpcs=most_calls,
    )
    server.add_insecure_port(str(address))
    return server


class _AdmitFirst(grpc.ServerInterceptor):
    """Judge a call by its headers. gRPC would first wait for a unary call's message, in one of the calls' threads."""

    def __init__(self, port: Port) -> None:
        self._port = port

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None:
            return None

        def serve(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
            try:
                self._port.admit(parse_caller(context.peer()), dict(context.invocation_metadata()))
            except Refusal as refusal:
                context.abort(refusal.code, str(refusal))
            if handler.request_streaming:
                return (handler.stream_stream or handler.stream_unary)(requests, context)
            if (request := next(requests, None)) is None:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no message.")
            return (handler.unary_stream or handler.unary_unary)(request, context)

        # On the wire, a unary call is a stream of one message.
        wrap = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return wrap(serve, handler.request_deserializer, handler.response_serializer)


def open_channel(address: str) -> grpc.Channel:
    # With a pool of its own, a new channel does not inherit the back-off of an earlier one to the same address.
    return grpc.insecure_channel(
        address, options=[*_OPTIONS, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    )


def describe(error: Exception) -> str:
    return str(error.details() if isinstance(error, grpc.Call) else error) or type(error).__name__
