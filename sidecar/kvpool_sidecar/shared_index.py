"""The pool's index, in memory that engines map, so that a scheduler's lookup never waits for the daemon."""

import mmap
import os
import weakref

import numpy as np

from kvpool._layout import Bytes
from kvpool_common.key_table import KeyTable


class SharedIndex(KeyTable):
    """Make it for as many keys as its column has rows: engines do not follow a table that grows."""

    def _reserve(self, size: int) -> Bytes:
        self.fd = os.memfd_create("kvpool-index")
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, size)
        return np.frombuffer(mmap.mmap(self.fd, size), np.uint8)
