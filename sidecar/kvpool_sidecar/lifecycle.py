"""Take the pool from a file to a carving in service, and back: allocate, reopen after a restart, carve, close.

This is the slow work that `LocalPool` must not do under its lock: a carving is built aside, and then put in service.

Invariant: slots change hands, and the pool is carved again, only when no process can still write to them. A writer is
dead once its lock on the pool's file is gone. Those of an earlier daemon are unknown by name, so all the slots that
they had open wait until each of them is dead or has attached again.

One thread calls `allocate`. Once `allocated` is true, the other methods may be called, by one thread at a time.
"""

import logging
from collections.abc import Container

from kvpool.protocol.layout import size_for, slots_in
from kvpool.protocol.messages import OpenWrite
from kvpool_common.process import StateLog
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.cache.slots import DamagedTable
from kvpool_sidecar.local_pool import LocalPool
from kvpool_sidecar.storage.capacity import INDEX_BYTES_PER_SLOT, NotEnoughMemory
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.storage.shared_index import SharedIndex
from kvpool_sidecar.storage.writer_lock import EarlierWriters, is_living, mark_of


class PoolLifecycle:
    _earlier_writers: EarlierWriters

    def __init__(self, file: PoolFile, pool: LocalPool, socket_path: str) -> None:
        self.file, self._pool, self._socket_path = file, pool, socket_path
        self.allocated = False
        self.memory_trouble: str | None = None
        self.index: SharedIndex | None = None  # of the carving in service
        self._memory_log = StateLog()

    @property
    def has_blocks(self) -> bool:
        usage = self._pool.usage()
        return usage.free < usage.capacity

    def allocate(self) -> bool:
        """Try to get the pool's memory, and serve the blocks that it holds."""
        try:
            self.file.allocate()
        except NotEnoughMemory as error:
            self.memory_trouble = str(error)
            self._memory_log.note(logging.ERROR, self.memory_trouble, state="short")
            return False
        self._pool.keep_reset_times_in(self.file.reset_times)
        try:
            if self.file.header.block_bytes:
                self._serve_carving()
        except DamagedTable as error:
            self.file.format(str(error))
        self._pool.end_provisional(keep_blocks=False)  # whose fingerprint an earlier daemon alone knew
        self._earlier_writers = EarlierWriters(self.file.fd, self._socket_path)  # this daemon has admitted none yet
        self.end_dead_writes(attached=())
        self.allocated, self.memory_trouble = True, None
        return True

    def account_for(self, engine: str, open_writes: list[OpenWrite]) -> None:
        """An engine that attaches lists its open writes, and its other write leases end."""
        if header := self._pool.header:
            self._pool.keep_only_writes(Holder(header.pool_id, HolderKind.ENGINE, engine), open_writes)
        if header or not open_writes:  # with no carving, nothing could hold the listed slots back
            self._earlier_writers.account_for(engine)

    def end_dead_writes(self, *, attached: Container[str]) -> None:
        for writer in self._pool.writers():
            detached = writer.kind is HolderKind.ENGINE and writer.name not in attached
            if detached and not is_living(self.file.fd, mark_of(writer.name)):
                self._pool.keep_only_writes(writer, [])
        if not self._earlier_writers.may_be_writing():
            self._pool.free_inherited_writes()

    def objection_to(self, block_bytes: int) -> str | None:
        """Return why the pool can never be carved into blocks of this size, with the cure."""
        if block_bytes < 1:
            return f"A block cannot have {block_bytes} bytes."
        slots, spare = slots_in(self.file.size, block_bytes), self.file.limits.beside_pool(self.file.size)
        if not slots:
            return (
                f"A block of {block_bytes} bytes does not fit a pool of {self.file.size}. "
                f"Raise the pool's size (spec.size, or --size) to well over {size_for(1, block_bytes)} bytes."
            )
        if spare is not None and slots * INDEX_BYTES_PER_SLOT > spare:
            return (
                f"The index of {slots} blocks needs {slots * INDEX_BYTES_PER_SLOT >> 20} MiB, but the sidecar's "
                f"memory limit leaves {spare >> 20} MiB. Raise that limit, or use larger blocks."
            )
        return None

    def carve(self, block_bytes: int) -> bool:
        """Return False while some process may be writing. If this raises, no carving is in service."""
        if self._earlier_writers.may_be_writing() or not self._pool.take_out_of_service():
            return False
        self.index = None
        self.file.carve(block_bytes)
        self._serve_carving()
        logging.info("Carved the pool into %d slots of %d bytes.", self.file.header.slots, block_bytes)
        return True

    def reset(self) -> None:
        self._pool.reset()

    def begin_provisional(self) -> None:
        self._pool.begin_provisional()

    def end_provisional(self, *, keep_blocks: bool) -> None:
        self._pool.end_provisional(keep_blocks=keep_blocks)

    def close(self) -> None:
        self._pool.take_out_of_service(even_if_writing=True)
        self.file.close()

    def _serve_carving(self) -> None:
        header = self.file.header
        table = header.table(self.file.memory)
        blocks = BlockPool(
            table,
            pool_id=header.pool_id,
            index_type=SharedIndex,
            now=self._pool.now(),
            emptied_at=self._pool.emptied_at,
        )
        assert isinstance(blocks.slots.index, SharedIndex)
        self._pool.put_in_service(header, blocks)
        self.index = blocks.slots.index  # last, since it says that the carving is in service
