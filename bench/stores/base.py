"""What a contender must do, and the memory that it copies from and to."""

import hashlib
import mmap
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Blocks = NDArray[np.uint8]  # (blocks, block bytes)


class Prefix(NamedTuple):
    """The first `length` blocks of one prompt, which lie in the engine's memory from block `at` on."""

    prompt: int
    length: int
    at: int = 0

    @property
    def place(self) -> slice:
        return slice(self.at, self.at + self.length)

    def hashes(self, size: int = 32) -> list[bytes]:
        stream = hashlib.shake_128(b"%d" % self.prompt).digest(self.length * size)
        return [stream[start : start + size] for start in range(0, len(stream), size)]


class Store(ABC):
    """`memory` stands for the engine's cache. `save`, `load` and `lookup` are timed, and return a number of blocks."""

    def __init__(self, blocks: int, block_bytes: int) -> None:
        # It starts a page, as pinned memory does. At malloc's offset, a plain memcpy stalls on some CPUs.
        raw = np.ones(blocks * block_bytes + mmap.PAGESIZE, np.uint8)
        self.memory: Blocks = raw[-raw.ctypes.data % mmap.PAGESIZE :][: blocks * block_bytes].reshape(blocks, -1)

    @abstractmethod
    def prepare(self, prefix: Prefix) -> Any:
        """Make a call's arguments, which an engine would have at hand."""

    @abstractmethod
    def save(self, call: Any) -> int: ...

    @abstractmethod
    def load(self, call: Any) -> int: ...

    def lookup(self, call: Any) -> int:
        raise NotImplementedError

    def finish(self, call: Any) -> None:  # noqa: B027 (most have nothing to do)
        """Clean up after a call, off the clock."""

    def settle(self) -> None:  # noqa: B027
        """Wait until other nodes can find what was saved, and a disk has written what is due."""
