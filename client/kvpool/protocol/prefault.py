"""Fill a process's page table for the pool, since a first touch costs ten times a copy."""

import ctypes
import threading

from kvpool.protocol.layout import Bytes

_MADV_POPULATE_WRITE = 23
_PREFAULT_PIECE = 16 << 20


def prefault(memory: Bytes, stop: threading.Event) -> None:
    """Older kernels decline."""
    madvise = ctypes.CDLL(None).madvise  # mmap.madvise would hold the interpreter lock throughout
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for start in range(0, len(memory), _PREFAULT_PIECE):
        piece = memory[start : start + _PREFAULT_PIECE]
        if stop.is_set() or madvise(piece.ctypes.data, len(piece), _MADV_POPULATE_WRITE):
            return
