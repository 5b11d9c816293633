"""The disk as a place to fetch from: one more owner beside the peers, whose speed is measured like theirs.

A lane reads into a buffer of its own, and only then decrypts into the pool. So a read that is late gives its slots back
at once, however long the device keeps the thread.

Invariant: a piece counts as read only if each block has proven its key, and no reset has come since it was found.
"""

import functools
import itertools
import threading
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.index import Rows
from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import Bytes, Header, SlotIds
from kvpool_sidecar.cache.block_pool import Origin
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.disk.health import Health, Trouble
from kvpool_sidecar.disk.idle import IdleWaiters
from kvpool_sidecar.disk.lanes import Lanes
from kvpool_sidecar.disk.store import Chunk, DiskStore
from kvpool_sidecar.fetch.piece import PieceRead
from kvpool_sidecar.fetch.source import BlockSource, Locations, Piece
from kvpool_sidecar.local_pool import LocalPool, StalePool
from kvpool_sidecar.storage.pool_file import PoolFile

_OWN = 0  # the disk's number as an owner. The peers' numbers follow its word of the masks.
_WORD = 64
_WRITER_SECONDS = 0.25
_SMALL_BLOCK_BYTES = 256 << 10  # threads that decrypt such blocks together mostly wait for the interpreter's lock
_MOST_PEER_READS = 32  # the peer service's other threads stay free for blocks in memory


class DiskSource:
    """`adopted` is clear for the moment in which a new engine's blocks are being adopted."""

    def __init__(self, pool: LocalPool, file: PoolFile, store: DiskStore, health: Health, peers: BlockSource) -> None:
        self.adopted, self.idle = threading.Event(), IdleWaiters(pool.disk_due)
        self.adopted.set()
        self._pool, self._file, self._store, self._health, self._peers = pool, file, store, health, peers
        self._lanes = Lanes("disk-read")
        self._decrypting_small, self._reserving, self._impatient_until = threading.Lock(), threading.Lock(), 0.0
        self._ids, self._peer_reads = itertools.count(1), threading.Semaphore(_MOST_PEER_READS)

    @property
    def is_usable(self) -> bool:
        return not self._health.is_avoided and not self._pool.leaving

    def locate(self, keys: Keys) -> Locations | None:
        if not self.adopted.wait(deadlines.DISK_ADOPTION):
            self.adopted.set()  # a large disk is adopted while the pod serves
        peers = self._peers.locate(keys)
        if self._store.blocks and self.is_usable and (here := self._store.has(keys)).any():
            return _WithDisk(self, here, peers)
        return peers

    def refresh(self, keys: Keys) -> None:
        self._store.refresh(keys)

    @contextmanager
    def in_memory(self, keys: Keys, header: Header) -> Iterator[None]:
        """For a peer: bring the leading keys that are on the disk into the pool, and hold them there meanwhile."""
        holder = Holder(header.pool_id, HolderKind.FETCH, f"disk-{next(self._ids)}")
        if self._peer_reads.acquire(blocking=False):
            read = PieceRead(self._pool, holder, 1, keys, is_wanted=lambda: True)
            read.run(_WithDisk(self, np.ones(len(keys), bool), None), _OWN, header, deadlines.PEER_DISK)
            self._peer_reads.release()
        try:
            yield
        finally:
            with suppress(StalePool):
                self._pool.release_all(holder)

    def read(self, piece: Piece) -> bool:
        """Once this has returned, nothing more is written to the piece's slots."""
        reset_at, rows = self._pool.reset_at, self._store.use_leading(piece.keys)
        if not len(rows) or piece.header.pool_id != self._store.pool_id:
            return False
        with self._after_writer(piece, len(rows)):
            positions, slots = piece.reserve(len(rows))
        if self._pool.reset_at != reset_at:  # a later reset voids the write lease
            return False
        keys, rows, blocks = piece.keys.take(positions, 0), rows[positions], piece.header.blocks(self._file.memory)
        chunks = self._store.chunks(rows, self._lanes.chunk_rows(len(rows), piece.header.block_bytes))
        reads = [_ChunkRead(c, keys[c.positions], rows[c.positions], slots[c.positions]) for c in chunks]
        futures = [self._lanes.submit(functools.partial(self._run, read, blocks), read.chunk) for read in reads]
        if wait(futures, piece.seconds).not_done:
            for read, future in zip(reads, futures, strict=True):
                future.cancel()
                read.abandon()
            self._health.note_late_read()
            return False
        return sum(future.result() for future in futures) == len(keys)

    @contextmanager
    def _after_writer(self, piece: Piece, count: int) -> Iterator[None]:
        """Let the writer have the blocks that this read would evict, unless it has just failed to keep up.

        A read can fill a small pool far faster than an engine does, and would cost it its newest blocks.
        """
        with self._reserving:
            with suppress(StalePool):
                may_wait = time.monotonic() >= self._impatient_until
                is_early = may_wait and self._pool.would_outrun_disk(piece.header.pool_id, piece.keys[:count])
                if is_early and not self.idle.wait(_WRITER_SECONDS):
                    self._impatient_until = time.monotonic() + deadlines.AVOID_PEER
            yield

    def _run(self, read: "_ChunkRead", blocks: Bytes, buffer: Bytes) -> int:
        """Return how many blocks have arrived."""
        segment = read.chunk.segment
        try:
            with self._health.watching():
                segment.read_slots(read.chunk.rows, buffer)
        except OSError as error:
            self._health.note(Trouble.UNREADABLE, error.strerror)
            self._store.discard(read.keys, read.rows)
            return 0
        with self._decrypting_small if blocks.shape[1] < _SMALL_BLOCK_BYTES else nullcontext():
            genuine = read.decrypt(buffer, blocks)
        if genuine is None:
            return 0
        void = genuine & (segment.seal.written_at(buffer) <= segment.state.void_before)
        if void.any():
            self._store.discard(read.keys[void], read.rows[void])
        if not genuine.all() and (damaged := self._store.discard(read.keys[~genuine], read.rows[~genuine])):
            self._health.note_damaged(damaged)
        return int(np.count_nonzero(genuine & ~void))


class _ChunkRead:
    def __init__(self, chunk: Chunk, keys: Keys, rows: Rows, slots: SlotIds) -> None:
        self.chunk, self.keys, self.rows, self._slots = chunk, keys, rows, slots
        self._writing, self._is_wanted = threading.Lock(), True

    def decrypt(self, buffer: Bytes, blocks: Bytes) -> Mask | None:
        with self._writing:
            return self.chunk.segment.seal.decrypt(self.keys, buffer, blocks, self._slots) if self._is_wanted else None

    def abandon(self) -> None:
        with self._writing:
            self._is_wanted = False


class _WithDisk:
    """The `Locations` of this pod's disk, and of its peers if any are known."""

    def __init__(self, disk: DiskSource, here: Mask, peers: Locations | None) -> None:
        self._disk, self._peers = disk, peers
        self.masks = np.column_stack([here.astype(np.uint64), *([peers.masks] if peers else [])])
        self.peer_disks = np.append(np.uint64(0), peers.peer_disks) if peers else np.zeros(1, np.uint64)

    def identity(self, owner: int) -> Hashable:
        return self._disk if owner == _OWN else self._others.identity(owner - _WORD)

    def origin(self, owner: int) -> Origin:
        return Origin.DISK if owner == _OWN else self._others.origin(owner - _WORD)

    def is_usable(self, owner: int) -> bool:
        return self._disk.is_usable if owner == _OWN else self._others.is_usable(owner - _WORD)

    def read(self, owner: int, piece: Piece) -> Future[bool]:
        if owner != _OWN:
            return self._others.read(owner - _WORD, piece)
        outcome: Future[bool] = Future()
        outcome.set_result(self._disk.read(piece))
        return outcome

    def refresh(self, owner: int, keys: Keys, header: Header) -> None:
        if owner == _OWN:
            self._disk.refresh(keys)
        else:
            self._others.refresh(owner - _WORD, keys, header)

    @property
    def _others(self) -> Locations:
        assert self._peers is not None, "only a peer has a number beyond the disk's"
        return self._peers
