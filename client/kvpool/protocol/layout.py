"""The pool file's format: a header, a slot table with one column per field, and equal slots.

The sidecar alone writes the header and the table. Engines read the pool id and the table, and copy the slots.
"""

import struct
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
SlotIds = NDArray[np.intp]  # the numbers of slots in the pool

FORMAT_VERSION = 1
PAGE_BYTES = 4096
MAX_SLOTS = 1 << 26

_MAGIC = b"KVPOOL\0\0"
_FIELDS = struct.Struct("<8sQQQQQ16s")
_CHECKSUM = struct.Struct("<I")
_POOL_ID = struct.Struct("<16xQ")
_ROW_BYTES = 16 + 8 + 8 + 4 + 1


class SlotTable(NamedTuple):
    keys: NDArray[np.uint64]
    generations: NDArray[np.uint64]  # rises whenever a write lease is granted or given up
    stamps: NDArray[np.int64]  # recency: larger is later, and 0 is leased or empty
    checks: NDArray[np.uint32]  # ties a ready slot's key to its row, so that damage shows; 0 for any other slot
    states: Bytes

    @classmethod
    def over(cls, memory: Bytes, slots: int) -> "SlotTable":
        keys, generations, stamps, checks, states, _ = np.split(memory, np.cumsum([16, 8, 8, 4, 1]) * slots)
        return cls(
            keys.view("<u8").reshape(slots, 2), generations.view("<u8"), stamps.view("<i8"), checks.view("<u4"), states
        )

    @classmethod
    def in_memory(cls, slots: int) -> "SlotTable":
        return cls.over(np.zeros(slots * _ROW_BYTES, np.uint8), slots)


@dataclass(frozen=True)
class Header:
    pool_id: int
    size: int
    block_bytes: int  # 0 until the first engine attaches
    slots: int
    boot_id: bytes  # of the kernel whose cache holds unwritten pages; zeros once all are on the medium

    @classmethod
    def read(cls, memory: Bytes) -> "Header | None":
        """Return None for a header that is damaged, or of another format."""
        raw = memory[: _FIELDS.size + _CHECKSUM.size].tobytes()
        magic, version, *fields = _FIELDS.unpack_from(raw)
        whole = raw[_FIELDS.size :] == _CHECKSUM.pack(zlib.crc32(raw[: _FIELDS.size]))
        return cls(*fields) if whole and (magic, version) == (_MAGIC, FORMAT_VERSION) else None

    def write(self, memory: Bytes) -> None:
        raw = _FIELDS.pack(_MAGIC, FORMAT_VERSION, self.pool_id, self.size, self.block_bytes, self.slots, self.boot_id)
        raw += _CHECKSUM.pack(zlib.crc32(raw))
        memory[: len(raw)] = np.frombuffer(raw, np.uint8)

    @property
    def data_offset(self) -> int:
        return _data_offset(self.slots)

    def table(self, memory: Bytes) -> SlotTable:
        return SlotTable.over(memory[PAGE_BYTES : self.data_offset], self.slots)

    def blocks(self, memory: Bytes) -> Bytes:
        end = self.data_offset + self.slots * self.block_bytes
        return memory[self.data_offset : end].reshape(self.slots, self.block_bytes)


def current_pool_id(memory: Bytes) -> int:
    return int(_POOL_ID.unpack_from(memory.data)[0])


def slots_in(size: int, block_bytes: int) -> int:
    """Return how many slots a file of `size` bytes holds."""
    slots = max(0, size - 2 * PAGE_BYTES) // (block_bytes + _ROW_BYTES)
    while size_for(slots + 1, block_bytes) <= size:  # the table's padding may leave room for a few more
        slots += 1
    return min(slots, MAX_SLOTS)


def size_for(slots: int, block_bytes: int) -> int:
    """Return the smallest file that holds `slots` slots."""
    return _data_offset(slots) + slots * block_bytes


def _data_offset(slots: int) -> int:
    return PAGE_BYTES - (-slots * _ROW_BYTES // PAGE_BYTES) * PAGE_BYTES
