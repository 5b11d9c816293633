"""Serve the admin API so that a probe is answered whatever other connections do.

uvicorn has no deadline for a request or for taking an answer, and at its limit it refuses the newcomer, which is the
probe. asyncio's own accept loop spins and logs while descriptors are short. So this module accepts connections
itself, and leaves HTTP to uvicorn. A connection has a deadline, and at the limit an old one gives way to the new.
When connections come faster than they can be served, all but the probes are shed.
"""

import asyncio
import re
import socket
import struct
from collections import Counter

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from kvpool_common.descriptors import RETRY_SECONDS, descriptor_limit, note_if_shortage
from kvpool_common.process import start_vital_thread

MAX_CONNECTIONS = 256
PATIENCE_SECONDS = 10.0  # for a client to take the last answer and to send all of its next request

_DEFER_SECONDS = 3
_PROBE = re.compile(rb"GET /(healthz|readyz)[ ?].*\r\n\r\n", re.DOTALL)
_QUEUE_LENGTH = struct.Struct("24xI")  # tcpi_unacked of struct tcp_info, which on a listener counts those that wait


def serve_admin(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,  # or a caller on loopback could name another's port as its own
        limit_concurrency=4 * MAX_CONNECTIONS,  # of handlers, which run on when their connection is closed
    )
    config.load()
    listener.setblocking(False)
    # The kernel holds a connection back until its first bytes, so a slow probe does not age among the others.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _DEFER_SECONDS)
    start_vital_thread("admin", lambda: asyncio.run(_Server(config).serve(listener)))


class _HttpConnection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_deadline()
        # No client that matters sends requests ahead. One that did could keep us working without reading a byte.
        if self.conn.trailing_data[0]:
            self.transport.close()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def host(self) -> str | None:
        return self.client[0] if self.client else None

    @property
    def is_being_served(self) -> bool:
        """Whether the next move is ours. No route reads a body, so a handler waits for a client only to write."""
        return self.cycle is not None and not self.cycle.response_complete and not self.flow.write_paused

    def _start_deadline(self) -> None:
        self._timer = self.loop.call_later(PATIENCE_SECONDS, self._on_deadline)

    def _on_deadline(self) -> None:
        if self.is_being_served:
            self._start_deadline()
        else:
            self.transport.abort()  # `close` would wait for the client to read


class _Server:
    def __init__(self, config: uvicorn.Config) -> None:
        self._config, self._state = config, ServerState()
        self._connections: list[_HttpConnection] = []  # oldest first

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        most = min(MAX_CONNECTIONS, descriptor_limit() // 8)  # members and engines need the rest
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
                if _queue_length(listener) > MAX_CONNECTIONS and not _is_probe(accepted):
                    accepted.close()
                    await asyncio.sleep(0)  # `sock_accept` does not yield while the queue has any
                    continue
                _, connection = await loop.connect_accepted_socket(self._new_connection, accepted)
            except OSError as error:
                note_if_shortage(error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._connections = [each for each in self._connections if each in self._state.connections]
            if len(self._connections) >= most:
                self._close_one()
            self._connections.append(connection)

    def _new_connection(self) -> _HttpConnection:
        return _HttpConnection(self._config, self._state, app_state={})

    def _close_one(self) -> None:
        """The host with the most connections loses one of its older half, if possible one that is not being served."""
        ((host, count),) = Counter(each.host for each in self._connections).most_common(1)
        older = [each for each in self._connections if each.host == host][: count // 2 + 1]
        victim = next((each for each in older if not each.is_being_served), older[0])
        self._connections.remove(victim)
        victim.transport.abort()


def _queue_length(listener: socket.socket) -> int:
    info = listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _QUEUE_LENGTH.size)
    return int(_QUEUE_LENGTH.unpack(info)[0])


def _is_probe(connection: socket.socket) -> bool:
    try:
        return _PROBE.match(connection.recv(4096, socket.MSG_PEEK)) is not None
    except OSError:  # silent, or gone
        return False
