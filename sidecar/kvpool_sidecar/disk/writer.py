"""Write blocks from memory to the disk, a batch at a time. For the worker's thread.

The directory says which of them no other disk has, and lists them here from that moment, so that the pool writes each
once. Without the directory, all are written.

Invariant: what reaches the device under a key was copied while the slot held that key's block throughout.
"""

import functools
import threading
import time
from contextlib import suppress

import numpy as np

from kvpool.protocol.keys import Mask
from kvpool.protocol.layout import Bytes
from kvpool_common.api.reports import DiskClaim
from kvpool_common.api.status import Unwritten
from kvpool_sidecar.cache.offers import Offer
from kvpool_sidecar.cache.write_behind import Blocks, Due
from kvpool_sidecar.directory.client import DirectoryClient
from kvpool_sidecar.disk.lanes import Lanes
from kvpool_sidecar.disk.store import Chunk
from kvpool_sidecar.disk.tenancy import Context, Tenancy
from kvpool_sidecar.local_pool import StalePool

_BATCH_SECONDS = 0.2  # a block is found, and outlives a kill, only once its batch has ended
_FIRST_BATCH_BYTES, _LARGEST_BATCH_BYTES = 8 << 20, 256 << 20
_MOST_BATCH_BLOCKS = 4096


class Writer:
    """The methods raise StalePool."""

    def __init__(self, context: Context, tenancy: Tenancy, directory: DirectoryClient, memory: Bytes) -> None:
        self._pool, self._store, self._health, self._allowance, _ = context
        self._tenancy, self._directory = tenancy, directory
        self._pool_id, self._memory = tenancy.header.pool_id, tenancy.header.blocks(memory)
        self._lanes, self._batch_bytes = Lanes("disk-write"), float(_FIRST_BATCH_BYTES)
        # One core encrypts faster than a drive writes, and each further thread would delay the engines' calls.
        self._encrypting = threading.Lock()
        self._due: Due | None = None
        self._was_overtaken = False

    @property
    def is_busy(self) -> bool:
        return self._due is not None

    @property
    def batch_blocks(self) -> int:
        return int(np.clip(self._batch_bytes // self._tenancy.slot_bytes, 1, _MOST_BATCH_BLOCKS))

    def write_next(self) -> None:
        """Take the next batch of what is due, oldest first.

        A writer that eviction has overtaken would catch only scraps of each prompt. So it goes on from the other end.
        """
        keys, missed = self._pool.take_missed(self._pool_id)
        if len(keys):
            missed += int(np.count_nonzero(~self._store.has(keys)))
        self._health.note_unwritten(Unwritten.TOO_SLOW, missed)
        self._was_overtaken = bool(missed) or (self._was_overtaken and self.is_busy)
        if (due := self._due or self._pool.scan_for_disk(self._pool_id)) is None:
            return
        count = self.batch_blocks
        batch, rest = (
            (slice(-count, None), slice(-count)) if self._was_overtaken else (slice(count), slice(count, None))
        )
        self._due = due.part(rest) if len(due.slots) > count else None
        self._write(self._pool.examine_for_disk(self._pool_id, due.part(batch)))

    def write_last_copies(self, offer: Offer) -> int:
        """Return how many of them are on a disk now."""
        return self._write(self._pool.look_up_for_disk(self._pool_id, offer))

    def _write(self, blocks: Blocks) -> int:
        """Return how many are here or need not be."""
        wanted = blocks.part(self._store.refresh(blocks.keys, blocks.used_at) < 0)
        if not len(wanted.keys):
            return len(blocks.keys)
        granted = self._directory.claim_for_disk(DiskClaim(wanted.keys, wanted.spare, self._store.keeps_for))
        claimed = wanted if granted is None else wanted.part(granted)
        written = self._write_claimed(claimed) if len(claimed.keys) else 0
        self._store.note_claimed(claimed.keys)
        return len(blocks.keys) - len(claimed.keys) + written

    def _write_claimed(self, blocks: Blocks) -> int:
        slot_bytes, began = self._tenancy.slot_bytes, time.monotonic()
        allowed = self._allowance.admit(len(blocks.keys), slot_bytes, self._pool.now() / 1e9)
        self._health.note_unwritten(Unwritten.WRITE_RATE, len(blocks.keys) - allowed)
        blocks = blocks.latest_first().part(slice(self._tenancy.make_room_for(allowed)))
        rows = self._store.begin_writes(blocks.keys)
        self._health.note_unwritten(Unwritten.FAILED, allowed - len(rows))
        chunks = self._store.chunks(rows, self._lanes.chunk_rows(len(rows), self._memory.shape[1]))
        futures = [self._lanes.submit(functools.partial(self._run, c, blocks.part(c.positions)), c) for c in chunks]
        written = np.zeros(len(rows), bool)
        for chunk, future in zip(chunks, futures, strict=True):
            written[chunk.positions] = future.result()
        count = int(np.count_nonzero(written))
        self._allowance.spend(count * slot_bytes, self._pool.now() / 1e9)
        self._health.note_written(count, count * slot_bytes)  # first, or a status would show blocks that seem adopted
        self._store.end_writes(rows, written, blocks.used_at[: len(rows)])
        if count:
            self._fit_batches_to(count * slot_bytes, time.monotonic() - began)
        return count

    def _run(self, chunk: Chunk, blocks: Blocks, buffer: Bytes) -> Mask:
        with self._encrypting:
            chunk.segment.seal.encrypt(blocks.keys, self._memory, blocks.slots, buffer, now=self._pool.now())
        whole = np.zeros(len(blocks.keys), bool)
        with suppress(StalePool):
            whole = self._pool.still_holds(self._pool_id, blocks)
        self._health.note_unwritten(Unwritten.TOO_SLOW, int(np.count_nonzero(~whole)))
        try:
            with self._health.watching():
                chunk.segment.write_slots(chunk.rows, buffer, only=whole)
        except OSError as error:
            self._health.note_write_error(error)
            self._health.note_unwritten(Unwritten.FAILED, int(np.count_nonzero(whole)))
            whole[:] = False
        return whole

    def _fit_batches_to(self, size: int, seconds: float) -> None:
        """A small batch that ends in time says nothing of the limit, since fixed costs dominate it."""
        ideal = size * _BATCH_SECONDS / seconds
        if seconds > _BATCH_SECONDS or ideal > self._batch_bytes:
            self._batch_bytes = min(ideal, 4 * self._batch_bytes, _LARGEST_BATCH_BYTES)
