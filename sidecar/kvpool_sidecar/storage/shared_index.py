"""The pool's index, in memory that engines map, so that a scheduler's lookup never waits for the daemon."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from kvpool.protocol.key_table import KeyTable
from kvpool.protocol.layout import Bytes

_MFD_CLOEXEC = 1


class SharedIndex(KeyTable):
    """Make it for as many keys as its column has rows: engines do not follow a table that grows."""

    def _reserve(self, size: int) -> Bytes:
        self.fd = _memory_file()
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, size)
        return np.frombuffer(mmap.mmap(self.fd, size), np.uint8)


def _memory_file() -> int:
    # Portable builds of Python, such as conda's, lack os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvpool-index", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
