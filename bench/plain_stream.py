"""The directory's gRPC stream over a plain socket: just enough HTTP/2 for one call.

With gRPC's Python client, a call costs its sender more than it costs the metaserver. A load made with it would take
the cores that the metaserver is measured on.
"""

import socket
import struct

from bench.results import require
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ACK, _END_STREAM, _END_HEADERS = 1, 1, 4
_FRAME_HEAD, _MESSAGE_HEAD, _FRAME_BYTES = 9, 5, 1 << 14
_INITIAL_WINDOW_SETTING, _DEFAULT_WINDOW, _LARGEST_WINDOW = 4, (1 << 16) - 1, (1 << 31) - 1
_CONNECTION, _CALL = 0, 1  # stream ids
_REQUEST_HEADERS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/kvpool.v1.Directory/Join",
    b":authority": b"metaserver",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}


class PlainStream:
    """It can take 2 GiB of answers in all."""

    def __init__(self, address: str) -> None:
        self.socket = socket.create_connection(Address.parse(address))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._frames, self._answers, self._unsent = bytearray(), bytearray(), bytearray()
        self._windows = {_CONNECTION: _DEFAULT_WINDOW, _CALL: _DEFAULT_WINDOW}
        self._initial_window = _DEFAULT_WINDOW
        self.socket.sendall(_PREFACE)
        self._write(_SETTINGS, 0, _CONNECTION, struct.pack(">HI", _INITIAL_WINDOW_SETTING, _LARGEST_WINDOW))
        self._write(_WINDOW_UPDATE, 0, _CONNECTION, (_LARGEST_WINDOW - _DEFAULT_WINDOW).to_bytes(4))
        headers = (b"\0%c%b%c%b" % (len(name), name, len(value), value) for name, value in _REQUEST_HEADERS.items())
        self._write(_HEADERS, _END_HEADERS, _CALL, b"".join(headers))

    def send(self, request: pb.Request) -> None:
        message = request.SerializeToString()
        self._unsent += len(message).to_bytes(_MESSAGE_HEAD) + message
        self._flush()

    def receive(self) -> list[pb.Answer]:
        """Read what has come, and return the answers that it completes."""
        try:
            received = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        require(received, "The metaserver closed a member's connection.")
        frames, pending, answers = self._frames, self._answers, []
        frames += received
        while len(frames) >= (end := _FRAME_HEAD + int.from_bytes(frames[:3])):
            self._take_frame(frames[3], frames[4], int.from_bytes(frames[5:_FRAME_HEAD]), frames[_FRAME_HEAD:end])
            del frames[:end]
        while len(pending) >= (end := _MESSAGE_HEAD + int.from_bytes(pending[:_MESSAGE_HEAD])):
            answers.append(pb.Answer.FromString(bytes(pending[_MESSAGE_HEAD:end])))
            del pending[:end]
        self._flush()
        return answers

    def close(self) -> None:
        self.socket.close()

    def _take_frame(self, kind: int, flags: int, stream: int, body: bytearray) -> None:
        has_ended = kind in (_RESET, _GO_AWAY) or (kind == _HEADERS and flags & _END_STREAM)
        require(not has_ended, "The metaserver ended a member's stream.")
        if kind == _DATA:
            self._answers += body
        elif kind == _WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(body)
        elif kind == _PING and not flags & _ACK:
            self._write(_PING, _ACK, _CONNECTION, body)
        elif kind == _SETTINGS and not flags & _ACK:
            window = dict(struct.iter_unpack(">HI", body)).get(_INITIAL_WINDOW_SETTING, self._initial_window)
            self._windows[_CALL] += window - self._initial_window
            self._initial_window = window
            self._write(_SETTINGS, _ACK, _CONNECTION, b"")

    def _flush(self) -> None:
        while (size := min(len(self._unsent), _FRAME_BYTES, *self._windows.values())) > 0:
            self._write(_DATA, 0, _CALL, self._unsent[:size])
            del self._unsent[:size]
            self._windows = {stream: window - size for stream, window in self._windows.items()}

    def _write(self, kind: int, flags: int, stream: int, body: bytes | bytearray) -> None:
        self.socket.sendall(len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body)
