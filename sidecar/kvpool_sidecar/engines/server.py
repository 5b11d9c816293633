"""The Unix socket that engines attach to: a thread for each connection, and the handshake."""

import functools
import logging
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kvpool.protocol import deadlines, messages
from kvpool_common.descriptors import RETRY_SECONDS, note_if_shortage
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.cache.leases import MAX_LEASES
from kvpool_sidecar.engines.calls import EngineCalls, Line
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.storage.writer_lock import open_as_writer

MAX_CONNECTIONS = 256


class EngineServer:
    def __init__(self, store: LocalPool, calls_for: Callable[[str, Line], EngineCalls]) -> None:
        self._store, self._calls_for = store, calls_for
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def serve(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, _ = listener.accept()
            except OSError as error:
                note_if_shortage(error)
                time.sleep(RETRY_SECONDS)
                continue
            connection = _Connection(accepted, self._store, self._calls_for)
            if self._room.acquire(blocking=False):
                start_vital_thread("engine", functools.partial(self._run, connection))
            else:
                connection.send(1, messages.Refused(f"The sidecar has {MAX_CONNECTIONS} connections, its limit.", True))
                accepted.close()

    def _run(self, connection: "_Connection") -> None:
        connection.run()
        self._room.release()


class _Connection:
    def __init__(
        self, accepted: socket.socket, store: LocalPool, calls_for: Callable[[str, Line], EngineCalls]
    ) -> None:
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", deadlines.SLOW_ENGINE, 0))
        self._socket, self._store, self._calls_for = accepted, store, calls_for
        self._sending = threading.Lock()
        self._calls: EngineCalls | None = None
        self._attached = False

    def run(self) -> None:
        frames: messages.FrameReader[messages.Request] = messages.FrameReader(messages.Request)
        attach_by = time.monotonic() + deadlines.SLOW_ENGINE
        try:
            while (self._attached or self._speaks_before(attach_by)) and (data := self._socket.recv(1 << 16)):
                for call, request in frames.feed(data):
                    self._handle(call, request)
        except OSError as error:
            note_if_shortage(error)
        except messages.ProtocolError as error:
            logging.warning("Closed an engine's connection. %s", error)
            self._store.tallies.protocol_errors["engine"] += 1
            self.send(0, messages.Refused(str(error)))
        with self._store.lock:
            if self._calls and not self._calls.closed:
                self._store.detach(self._calls.engine)
            self._hang_up()
            self._calls = None  # or the two keep each other alive, and with them the index of an earlier carving
        with self._sending:
            self._socket.close()

    def send(self, call: int, reply: messages.Reply) -> None:
        with self._sending:
            try:
                self._socket.sendall(messages.frame(call, reply))
            except OSError:
                with suppress(OSError):  # part of a frame may have gone out
                    self._socket.shutdown(socket.SHUT_RDWR)

    def send_without_waiting(self, call: int, reply: messages.Counted) -> bool:
        if not self._sending.acquire(blocking=False):
            return False
        try:
            self._socket.send(
                messages.frame(call, reply), socket.MSG_DONTWAIT
            )  # so small a frame goes whole or not at all
        except OSError:
            return False
        finally:
            self._sending.release()
        return True

    def _handle(self, call: int, request: messages.Request) -> None:
        if isinstance(request, messages.Attach) and not self._attached:
            self._attach(call, request)
        elif isinstance(request, messages.Attach) or self._calls is None:
            raise messages.ProtocolError("A connection attaches once, and only an engine that did may make calls.")
        else:
            self._calls.handle(call, request)

    def _attach(self, call: int, request: messages.Attach) -> None:
        if len(request.open_writes) > MAX_LEASES or any(len(write.slots) % 8 for write in request.open_writes):
            raise messages.ProtocolError(f"The open writes are malformed, or more than {MAX_LEASES}.")
        with self._store.lock:
            # The engine may have attached since, on a later connection, and hold leases that this list lacks.
            if self._is_abandoned():
                raise ConnectionAbortedError
            reply = self._store.attach(request, self._hang_up)
            self._attached = isinstance(reply, messages.Attached)
            index_fds = []
            if self._attached and request.identity is not None:
                self._calls = self._calls_for(request.engine, self)  # which keeps the index, and so its file, open
                index_fds.append(self._store.index.fd)
        if not self._attached:
            self.send(call, reply)
            return
        pool_fd = open_as_writer(self._store.file.fd, request.engine)
        try:
            socket.send_fds(self._socket, [messages.frame(call, reply)], [pool_fd, *index_fds])
        finally:
            os.close(pool_fd)  # or the writer would live as long as the daemon

    def _speaks_before(self, deadline: float) -> bool:
        seconds = deadline - time.monotonic()
        return seconds > 0 and self._poll(select.POLLIN, seconds)

    def _is_abandoned(self) -> bool:
        return self._poll(select.POLLHUP, 0)

    def _poll(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(seconds * 1000))

    def _hang_up(self) -> None:
        """Under the store's lock, so that no call of this connection is handled afterwards."""
        if self._calls:
            self._calls.close()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
