"""What the machine can do with as many threads as kvpool uses: the same bytes, with no index and no bookkeeping."""

import mmap
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.stores.base import Blocks, Prefix, Store

_REQUEST = struct.Struct("<QQQQ")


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
    def __init__(self, blocks: int, block_bytes: int, *, pool_bytes: int, port: int, threads: int) -> None:
        super().__init__(blocks, block_bytes, pool_bytes=pool_bytes)
        listener = socket.create_server(("127.0.0.1", port))
        for _ in range(threads):
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _serve(self, listener: socket.socket) -> None:
        reader, _ = listener.accept()
        reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while request := reader.recv(_REQUEST.size, socket.MSG_WAITALL):
            prompt, length, start, stop = _REQUEST.unpack(request)
            reader.sendall(self.prepare(Prefix(prompt, length))[2][start:stop].data)


class SocketReader(Memcpy):
    """Each thread receives its share into the pool, over a connection of its own, and then copies it once."""

    def __init__(self, blocks: int, block_bytes: int, *, pool_bytes: int, port: int, threads: int) -> None:
        super().__init__(blocks, block_bytes, pool_bytes=pool_bytes)
        self._port, self._count, self._threads = port, threads, ThreadPoolExecutor(threads)
        self._sources: list[socket.socket] = []

    def load(self, call: tuple[Prefix, Blocks, Blocks]) -> int:
        prefix, memory, pool = call

        def receive(source: socket.socket, share: slice) -> int:
            source.sendall(_REQUEST.pack(prefix.prompt, prefix.length, share.start, share.stop))
            source.recv_into(pool[share].data, 0, socket.MSG_WAITALL)
            memory[share] = pool[share]
            return len(pool[share])

        self._sources = self._sources or [
            socket.create_connection(("127.0.0.1", self._port)) for _ in range(self._count)
        ]
        size = -(-prefix.length // self._count)
        shares = [slice(start, start + size) for start in range(0, prefix.length, size)]
        return sum(self._threads.map(receive, self._sources, shares))
