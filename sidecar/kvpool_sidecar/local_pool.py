"""The daemon's shared state: the pool's file, its present carving, and the engines attached to it.

Hold `lock` for everything here and below, unless a method says otherwise. A carving aliases the file, so whoever
keeps `leases` while not holding the lock must check afterwards that it is still the store's.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool.protocol.layout import SlotTable, size_for, slots_in
from kvpool.protocol.messages import PROTOCOL, Attach, Attached, Identity, Refused
from kvpool_common.policy import DEFAULT_OWNER_THRESHOLD, Policy
from kvpool_common.process import StateLog
from kvpool_sidecar.cache.block_pool import BlockPool, Counts
from kvpool_sidecar.cache.checkpoints import Checkpoints
from kvpool_sidecar.cache.leases import Leases
from kvpool_sidecar.cache.slots import DamagedTable
from kvpool_sidecar.storage.capacity import INDEX_BYTES_PER_SLOT, NotEnoughMemory
from kvpool_sidecar.storage.pool_file import PoolFile
from kvpool_sidecar.storage.shared_index import SharedIndex
from kvpool_sidecar.storage.writer_lock import Mark, has_writer_of_first_release, is_living, living_marks, mark_of

FETCHER = "fetcher"  # the writer of fetched blocks, whose leases the daemon ends itself
MAX_IDENTITY_CHARACTERS = 1 << 13

_REFUSAL_SHOWN_SECONDS = 5.0  # a refused engine asks again far more often


class Engine(NamedTuple):
    identity: Identity
    hang_up: Callable[[], None]


@dataclass(slots=True)
class Tallies:
    """What happens around the pool, beside the pool's own counts."""

    lookups: int = 0
    misses: int = 0
    fetched_bytes: int = 0
    failed_fetches: int = 0
    protocol_errors: Counter[str] = field(default_factory=Counter)  # by who broke the protocol


class LocalPool:
    def __init__(self, file: PoolFile, socket_path: str) -> None:
        self.lock = threading.Lock()
        self.file = file
        self.allocated = False
        self.memory_trouble: str | None = None
        self.leases: Leases | None = None  # None until the pool is carved
        self.engines: dict[str, Engine] = {}
        self.identity: Identity | None = None  # of the latest engine
        self.counts, self.tallies = Counts(), Tallies()
        self.policy, self._owner_threshold = Policy.TWO_CLASS, DEFAULT_OWNER_THRESHOLD
        self._unaccounted: set[Mark] = set()  # writers that may hold write leases of an earlier daemon
        self._socket_path = socket_path
        self._has_unmarked_writer = has_writer_of_first_release(socket_path)  # and so may that one
        self._refusal, self._refused_at = "", -_REFUSAL_SHOWN_SECONDS
        self._memory_log = StateLog()

    def allocate(self) -> bool:
        """Try to get the pool's memory and find what it holds. This can take long, so call it without the lock."""
        try:
            self.file.allocate()
        except NotEnoughMemory as error:
            self.memory_trouble = str(error)
            self._memory_log.note(logging.ERROR, self.memory_trouble, state="short")
            return False
        leases = None
        try:
            if self.file.header.block_bytes:
                leases = self._open(self.file.header.table(self.file.memory))
        except DamagedTable as error:
            self.file.format(str(error))
        with self.lock:
            self._unaccounted = living_marks(self.file.fd)  # this daemon has admitted none yet
            self.leases, self.allocated, self.memory_trouble = leases, True, None
            self.set_policy(self.policy, self._owner_threshold)
            self.keep_up()
        return True

    def set_policy(self, policy: Policy, owner_threshold: int) -> None:
        self.policy, self._owner_threshold = policy, owner_threshold
        if self.leases:
            self.leases.pool.set_policy(policy, owner_threshold)

    @property
    def refusal(self) -> str | None:
        """Why an engine is being refused."""
        return self._refusal if time.monotonic() - self._refused_at < _REFUSAL_SHOWN_SECONDS else None

    def attach(self, request: Attach, hang_up: Callable[[], None]) -> Attached | Refused:
        if request.protocol != PROTOCOL:
            return self._refuse("The engine and its sidecar run different releases of kvpool. Use the same for both.")
        if not self.allocated:
            reason = self.memory_trouble or "The sidecar is allocating the pool."
            return Refused(reason, for_now=True, allocating=self.file.inode)
        if request.identity is not None:
            if earlier := self.engines.pop(request.engine, None):
                earlier.hang_up()
            if refused := self._make_way_for(request, request.identity):
                return refused
            self.engines[request.engine], self.identity = Engine(request.identity, hang_up), request.identity
            logging.info("An engine attached, with fingerprint %r.", request.identity.fingerprint[:64])
        return Attached(self.file.size)

    @property
    def index(self) -> SharedIndex:
        """Of a pool that is carved."""
        index = self.leases and self.leases.pool.slots.index
        assert isinstance(index, SharedIndex)
        return index

    def detach(self, engine: str) -> None:
        del self.engines[engine]
        logging.info("An engine detached.")

    def keep_up(self) -> None:
        """End the leases of readers that took too long and of writers that are dead."""
        self._unaccounted = {mark for mark in self._unaccounted if is_living(self.file.fd, mark)}
        self._has_unmarked_writer = self._has_unmarked_writer and has_writer_of_first_release(self._socket_path)
        if self.leases:
            self.leases.expire(time.monotonic())
            for writer in self.leases.writers() - {FETCHER} - self.engines.keys():
                if not is_living(self.file.fd, mark_of(writer)):
                    self.leases.forget(writer)
            if not self._may_have_inherited_writes():
                self.leases.free_inherited()

    def _may_have_inherited_writes(self) -> bool:
        return bool(self._unaccounted) or self._has_unmarked_writer

    def _make_way_for(self, request: Attach, identity: Identity) -> Refused | None:
        if len(repr(identity)) > MAX_IDENTITY_CHARACTERS or request.engine == FETCHER:
            return self._refuse(f"An engine's description may have {MAX_IDENTITY_CHARACTERS} characters. Shorten it.")
        if self.leases:
            self.leases.keep_only(request.engine, request.open_writes)
        if self.leases or not request.open_writes:
            self._unaccounted.discard(mark_of(request.engine))
        self.keep_up()
        if self.leases and identity.block_bytes == self.file.header.block_bytes:
            return None
        if reason := self._objection_to(identity.block_bytes):
            return self._refuse(reason)
        if self._may_have_inherited_writes() or (self.leases and self.leases.is_writing()):
            return Refused("The pool cannot be carved while an earlier engine may be writing to it.", for_now=True)
        self.leases = None  # if opening fails, the old carving must not stay in service
        self.leases = self._open(self.file.carve(identity.block_bytes))
        self.leases.keep_only(request.engine, [])
        logging.info("Carved the pool into %d slots of %d bytes.", self.file.header.slots, identity.block_bytes)
        return None

    def _objection_to(self, block_bytes: int) -> str | None:
        if self.engines:
            return (
                f"This pool has blocks of {self.file.header.block_bytes} bytes while another engine is attached, "
                f"not of {block_bytes}. Use that size, or a sidecar of your own."
            )
        if block_bytes < 1:
            return f"A block cannot have {block_bytes} bytes."
        slots, spare = slots_in(self.file.size, block_bytes), self.file.room.beside_pool(self.file.size)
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

    def _refuse(self, reason: str) -> Refused:
        if reason != self.refusal:
            logging.warning("Refused an engine. %s", reason)
        self._refusal, self._refused_at = reason, time.monotonic()
        return Refused(reason)

    def _open(self, table: SlotTable) -> Leases:
        pool = BlockPool(table, pool_id=self.file.header.pool_id, counts=self.counts, index_type=SharedIndex)
        pool.set_policy(self.policy, self._owner_threshold)
        return Leases(pool, Checkpoints(pool))
