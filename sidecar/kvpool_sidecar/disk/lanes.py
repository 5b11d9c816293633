"""A few threads for one direction of I/O, each with a buffer. While one encrypts, the others keep the device busy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvpool.protocol.layout import Bytes
from kvpool_common.api.sidecar_memory import DISK_BUFFER_BYTES
from kvpool_sidecar.disk.format import Geometry
from kvpool_sidecar.disk.segment import aligned
from kvpool_sidecar.disk.store import Chunk

Result = TypeVar("Result")

_MOST_LANES = 8
_CHUNK_BYTES = 4 << 20
_SMALLEST_CHUNK_BYTES = 512 << 10


def buffer_bytes(slot_bytes: int) -> int:
    """Return the most that the lanes of both directions take."""
    return max(DISK_BUFFER_BYTES, 2 * slot_bytes)


class Lanes:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._threads: tuple[int, ThreadPoolExecutor] | None = None  # for one size of slot
        self._local = threading.local()

    @staticmethod
    def chunk_rows(rows: int, block_bytes: int) -> int:
        """Return how many of them to give to one lane at a time."""
        slot_bytes = Geometry(block_bytes, 0).slot_bytes
        share = max(-(-rows // _MOST_LANES), _SMALLEST_CHUNK_BYTES // slot_bytes)
        return max(1, min(share, _CHUNK_BYTES // slot_bytes))

    def submit(self, work: Callable[[Bytes], Result], chunk: Chunk) -> Future[Result]:
        """`work` gets a buffer with a slot for each of the chunk's rows."""
        slot_bytes = chunk.segment.geometry.slot_bytes
        with self._lock:
            if self._threads is None or self._threads[0] != slot_bytes:  # the old threads end with their executor
                count = min(_MOST_LANES, buffer_bytes(slot_bytes) // 2 // slot_bytes)
                self._threads = slot_bytes, ThreadPoolExecutor(count, self._name)
            return self._threads[1].submit(lambda: work(self._buffer(slot_bytes)[: len(chunk.rows)]))

    def _buffer(self, slot_bytes: int) -> Bytes:
        if not hasattr(self._local, "buffer"):
            self._local.buffer = aligned(max(1, _CHUNK_BYTES // slot_bytes) * slot_bytes).reshape(-1, slot_bytes)
        buffer: Bytes = self._local.buffer
        return buffer
