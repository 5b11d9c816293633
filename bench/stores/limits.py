"""What one thread can do: the same bytes in one piece, with no index and no bookkeeping."""

import mmap
import socket
import struct
import threading

import numpy as np

from bench.stores.base import Blocks, Prefix, Store

_REQUEST = struct.Struct("<QQ")


class Memcpy(Store):
    """Its pool is a ring in shared memory, the kind of memory that kvpool's is."""

    def __init__(self, blocks: int, block_bytes: int, *, pool_bytes: int) -> None:
        super().__init__(blocks, block_bytes)
        self._pool: Blocks = np.frombuffer(mmap.mmap(-1, pool_bytes), np.uint8).reshape(-1, block_bytes)
        self._pool.fill(0)
        self._starts: dict[int, int] = {}
        self._next = 0

    def prepare(self, prefix: Prefix) -> tuple[Prefix, Blocks, Blocks]:
        if prefix.prompt not in self._starts:
            start = self._next if self._next + prefix.length <= len(self._pool) else 0
            self._starts[prefix.prompt], self._next = start, start + prefix.length
        return prefix, self.memory[prefix.place], self._pool[self._starts[prefix.prompt] :][: prefix.length]

    def save(self, call: tuple[Prefix, Blocks, Blocks]) -> int:
        _, memory, pool = call
        pool[:] = memory
        return len(pool)

    def load(self, call: tuple[Prefix, Blocks, Blocks]) -> int:
        _, memory, pool = call
        memory[:] = pool
        return len(pool)


class SocketSource(Memcpy):
    def __init__(self, blocks: int, block_bytes: int, *, pool_bytes: int, port: int) -> None:
        super().__init__(blocks, block_bytes, pool_bytes=pool_bytes)
        threading.Thread(target=self._serve, args=(socket.create_server(("127.0.0.1", port)),), daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        reader, _ = listener.accept()
        reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request := reader.recv(_REQUEST.size, socket.MSG_WAITALL):
            reader.sendall(self.prepare(Prefix(*_REQUEST.unpack(request)))[2].data)


class SocketReader(Memcpy):
    """Receives into its pool, and then copies once."""

    def __init__(self, blocks: int, block_bytes: int, *, pool_bytes: int, port: int) -> None:
        super().__init__(blocks, block_bytes, pool_bytes=pool_bytes)
        self._port = port
        self._source: socket.socket | None = None

    def load(self, call: tuple[Prefix, Blocks, Blocks]) -> int:
        prefix, _, pool = call
        self._source = self._source or socket.create_connection(("127.0.0.1", self._port))
        self._source.sendall(_REQUEST.pack(prefix.prompt, prefix.length))
        self._source.recv_into(pool.data, 0, socket.MSG_WAITALL)
        return super().load(call)
