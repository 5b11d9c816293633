"""Serve the Unix socket that engines attach to: a thread for each connection, its frames, and its descriptors."""

import functools
import logging
import os
import select
import socket
import struct
import threading
import time
from contextlib import suppress

from kvpool.protocol import deadlines, messages
from kvpool_common.descriptors import RETRY_SECONDS, note_if_shortage
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.cache.leases import MAX_LEASES, Holder
from kvpool_sidecar.counters import Stat
from kvpool_sidecar.engines.calls import EngineCalls, Services
from kvpool_sidecar.engines.registry import EngineRegistry
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.storage.shared_index import SharedIndex
from kvpool_sidecar.storage.writer_lock import open_as_writer

MAX_CONNECTIONS = 256


class EngineServer:
    def __init__(self, file: PoolFile, registry: EngineRegistry, services: Services) -> None:
        self._file, self._registry, self._services = file, registry, services
        self._room = threading.Semaphore(MAX_CONNECTIONS)

    def serve(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, _ = listener.accept()
            except OSError as error:
                note_if_shortage(error)
                time.sleep(RETRY_SECONDS)
                continue
            connection = _SocketConnection(accepted, self._file, self._registry, self._services)
            if self._room.acquire(blocking=False):
                start_vital_thread("engine", functools.partial(self._run, connection))
            else:
                connection.send(1, messages.Refused(f"The sidecar has {MAX_CONNECTIONS} connections, its limit.", True))
                accepted.close()

    def _run(self, connection: "_SocketConnection") -> None:
        connection.run()
        self._room.release()


class _SocketConnection:
    def __init__(self, accepted: socket.socket, file: PoolFile, registry: EngineRegistry, services: Services) -> None:
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", deadlines.SLOW_ENGINE, 0))
        self._socket, self._file, self._registry, self._services = accepted, file, registry, services
        self._sending = threading.Lock()
        self._engine: str | None = None  # its name, once it or one of its ranks has attached
        self._calls: EngineCalls | None = None
        self._index: SharedIndex | None = None  # whose file stays open for as long as this is held

    def run(self) -> None:
        frames: messages.FrameReader[messages.Request] = messages.FrameReader(messages.Request)
        attach_by = time.monotonic() + deadlines.SLOW_ENGINE
        try:
            while (self._engine is not None or self._speaks_before(attach_by)) and (data := self._socket.recv(1 << 16)):
                for call, request in frames.feed(data):
                    self._handle(call, request)
        except OSError as error:
            note_if_shortage(error)
        except messages.ProtocolError as error:
            logging.warning("Closed an engine's connection. %s", error)
            self._services.counters.add(Stat.ENGINE_PROTOCOL_ERRORS)
            self.send(0, messages.Refused(str(error)))
        if self._engine is None:
            self.hang_up()
        else:
            self._registry.detach(self._engine, self)
        self._calls = self._index = None  # the calls refer back to this connection, so neither would be freed
        with self._sending:
            self._socket.close()

    def send(self, call: int, reply: messages.Reply) -> None:
        with self._sending:
            try:
                self._socket.sendall(messages.frame(call, reply))
            except OSError:
                with suppress(OSError):  # part of a frame may have gone out
                    self._socket.shutdown(socket.SHUT_RDWR)

    def is_abandoned(self) -> bool:
        return self._poll(select.POLLHUP, 0)

    def is_retired(self) -> bool:
        calls = self._calls
        return calls is not None and calls.retired

    def admit(self, holder: Holder, index: SharedIndex) -> None:
        self._calls, self._index = EngineCalls(holder, self.send, self._services), index

    def hang_up(self) -> None:
        if self._calls:
            self._calls.close()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _handle(self, call: int, request: messages.Request) -> None:
        if isinstance(request, messages.Attach) and self._engine is None:
            self._attach(call, request)
        elif isinstance(request, messages.Attach) or self._calls is None:
            raise messages.ProtocolError("A connection attaches once, and only an engine that did may make calls.")
        else:
            self._calls.handle(call, request)

    def _attach(self, call: int, request: messages.Attach) -> None:
        if len(request.open_writes) > MAX_LEASES or any(len(write.slots) % 8 for write in request.open_writes):
            raise messages.ProtocolError(f"The open writes are malformed, or more than {MAX_LEASES}.")
        if refused := self._registry.attach(request, self):
            self.send(call, refused)
            return
        self._engine = request.engine
        self._services.pool.changed.set()  # so that the metaserver hears of the engine soon
        if self._services.disk and request.identity:
            self._services.disk.expect_engine(request.identity.fingerprint)
        pool_fd = open_as_writer(self._file.fd, request.engine)
        try:
            fds = [pool_fd] if self._index is None else [pool_fd, self._index.fd]
            socket.send_fds(self._socket, [messages.frame(call, messages.Attached(self._file.size))], fds)
        finally:
            os.close(pool_fd)  # or the writer would live as long as the daemon

    def _speaks_before(self, deadline: float) -> bool:
        seconds = deadline - time.monotonic()
        return seconds > 0 and self._poll(select.POLLIN, seconds)

    def _poll(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(seconds * 1000))
