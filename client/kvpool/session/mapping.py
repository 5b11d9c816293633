"""The pool as a process maps it, and the grants that say which slots it may copy.

A read lease can expire, and the pool can be carved again, while a copy runs. So a grant names the pool id and each
slot's generation, which rises before a slot is written.

Invariant: if both are unchanged after a copy, the slots held the granted blocks throughout.
"""

import mmap
import os
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import KeyFinder, index_bytes
from kvpool.protocol.keys import Indices
from kvpool.protocol.layout import Bytes, Header, SlotIds, SlotTable, current_pool_id
from kvpool.protocol.prefault import prefault


@dataclass(frozen=True, slots=True)
class Grant:
    """A lease on slots. It can be pickled, so a scheduler can hand it to its ranks.

    A read grant has a slot for each of the `count` leading keys. A write grant admits the `count` leading keys, and
    has a slot for those that were absent: `new` gives their positions among the keys.
    """

    lease: int
    pool_id: int
    count: int
    slots: SlotIds
    generations: NDArray[np.uint64]
    new: Indices

    def begins_with(self, parts: list["Grant"]) -> bool:
        """Say whether the parts, end to end, are the very blocks that this read grant starts with."""
        start = 0
        for part in parts:
            ours = slice(start, start + part.count)
            same_slots = part.pool_id == self.pool_id and np.array_equal(part.slots, self.slots[ours])
            if not (same_slots and np.array_equal(part.generations, self.generations[ours])):
                return False
            start = ours.stop
        return True


class _Carving(NamedTuple):
    pool_id: int
    table: SlotTable
    blocks: Bytes
    first_address: int


class Mapping:
    """Unmapped when the last reference to it, or to an array that it gave out, is gone."""

    def __init__(self, fd: int, size: int) -> None:
        status = os.fstat(fd)
        self.file_id = (status.st_dev, status.st_ino, size)
        mapped = mmap.mmap(fd, size)
        # The kernel takes a file with no name for the process's own memory, and would put every prompt in a core dump.
        mapped.madvise(mmap.MADV_DONTDUMP)
        self.memory: Bytes = np.frombuffer(mapped, np.uint8)
        self._carving: _Carving | None = None

    def blocks(self, grant: Grant) -> Bytes | None:
        """Return all slots as a (slots, block bytes) array, or None if the grant no longer holds.

        A writer asks before it copies. A reader asks before and again after, since its lease may have expired.
        """
        carving = self._carving_for(grant)
        return None if carving is None else carving.blocks

    def addresses(self, grant: Grant, slots: SlotIds, slot_bytes: int) -> NDArray[np.int64] | None:
        """Like `blocks`, but return where `slots` start, or None if slots have another size.

        The addresses are valid for as long as this mapping lives.
        """
        carving = self._carving_for(grant)
        if carving is None or carving.blocks.shape[1] != slot_bytes:
            return None
        if not set(grant.slots.tolist()).issuperset(slots.tolist()):  # nothing checks an address later
            raise ValueError("The grant does not cover these slots.")
        return slots * slot_bytes + carving.first_address

    def table(self) -> tuple[int, SlotTable] | None:
        """Return the present pool id, and a view of the slot table."""
        carving = self._carving_of(current_pool_id(self.memory))
        return None if carving is None else (carving.pool_id, carving.table)

    def _carving_of(self, pool_id: int) -> _Carving | None:
        carving = self._carving
        if carving is None or carving.pool_id != pool_id:
            header = Header.read(self.memory)
            if header is None or header.pool_id != pool_id or header.size != len(self.memory):
                return None
            blocks = header.blocks(self.memory)
            carving = _Carving(header.pool_id, header.table(self.memory), blocks, blocks.ctypes.data)
            self._carving = carving
        return carving

    def _carving_for(self, grant: Grant) -> _Carving | None:
        if (carving := self._carving_of(grant.pool_id)) is None:
            return None
        unchanged = carving.table.generations[grant.slots].tobytes() == grant.generations.tobytes()
        # The pool id is read last: it changes before a new carving disturbs the generations.
        return carving if unchanged and current_pool_id(self.memory) == grant.pool_id else None

    def index_in(self, fd: int) -> KeyFinder:
        """Map the sidecar's index of the present carving."""
        if (header := Header.read(self.memory)) is None:
            raise ValueError("its pool's header is damaged")
        cells = np.frombuffer(mmap.mmap(fd, index_bytes(header.slots), access=mmap.ACCESS_READ), np.uint8)
        return KeyFinder(header.table(self.memory).keys, cells, expected=header.slots)

    def prefault(self, stop: threading.Event) -> None:
        prefault(self.memory, stop)
