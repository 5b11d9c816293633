"""Who holds which lease on one carving of the pool. No I/O; the caller passes the time.

A read lease may expire, so its holder checks afterwards. A write lease never does: it ends by commit, by abort, or
because its writer is proven dead.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import NO_KEYS, Indices, Keys
from kvpool.protocol.messages import Checkpoint, OpenWrite
from kvpool_sidecar.cache.block_pool import BlockPool, Foretell, WriteLease
from kvpool_sidecar.cache.checkpoints import Checkpoints, Claims

MAX_LEASES = 1 << 16  # of each kind; an engine has one or two for each request that it is running


class _Read(NamedTuple):
    slots: Indices
    expires: float


class _Write(NamedTuple):
    write: WriteLease
    checkpoint: Checkpoint | None


class TooManyLeases(ValueError):
    def __init__(self) -> None:
        super().__init__(f"{MAX_LEASES} leases are open, which is the limit. End some first.")


class Leases:
    def __init__(self, pool: BlockPool, checkpoints: Checkpoints) -> None:
        self.pool, self._checkpoints = pool, checkpoints
        self._reads: dict[tuple[Hashable, Hashable], _Read] = {}
        self._writes: defaultdict[str, dict[int, _Write]] = defaultdict(dict)
        self._claims: defaultdict[str, Claims] = defaultdict(dict)
        self._inherited = pool.unfinished_writes()  # from an earlier daemon, whose writers may live on

    def read(self, holder: Hashable, lease: Hashable, keys: Keys, *, expires: float) -> Indices:
        """Lease the leading keys that are here. If there are none, there is no lease."""
        if len(self._reads) >= MAX_LEASES:
            raise TooManyLeases
        slots = self.pool.pin(keys)
        self.release(holder, lease)
        if len(slots):
            self._reads[holder, lease] = _Read(slots, expires)
        return slots

    def release(self, holder: Hashable, lease: Hashable, *, hit: bool = False, served: bool = False) -> bool:
        """Return whether the lease had held until now."""
        if read := self._reads.pop((holder, lease), None):
            if hit or served:
                self._checkpoints.note_hits(read.slots)
            self.pool.release(read.slots, hit=hit)
        return read is not None

    def release_all(self, holder: Hashable) -> None:
        for name in [name for name in self._reads if name[0] == holder]:
            self.release(*name)

    def expire(self, now: float) -> None:
        for name in [name for name, read in self._reads.items() if read.expires <= now]:
            self.release(*name)

    def is_reading(self, holder: Hashable) -> bool:
        return any(name[0] == holder for name in self._reads)

    def write(
        self,
        writer: str,
        lease: int,
        keys: Keys,
        *,
        fetched: bool = False,
        retried: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> WriteLease:
        held = self._writes[writer]
        if len(held) >= MAX_LEASES:
            raise TooManyLeases
        if lease in held:
            raise ValueError(f"WriteLease lease {lease} is open already.")
        if checkpoint and (len(keys) != 1 or checkpoint.keep < 1):
            raise ValueError("A checkpoint is one block, and a request keeps at least one.")
        held[lease] = _Write(self.pool.reserve(keys, fetched=fetched, retried=retried), checkpoint)
        return held[lease].write

    def prepare(self, writer: str, lease: int) -> None:
        if held := self._writes[writer].get(lease):
            self.pool.prepare(held.write)

    def commit(self, writer: str, lease: int, foretell: Foretell = None) -> int:
        """Return how many leading keys are now in the pool. An unknown lease stores nothing."""
        if (held := self._writes[writer].pop(lease, None)) is None:
            return 0
        stored = self.pool.commit(held.write, foretell)
        if stored and held.checkpoint:
            self._checkpoints.note_checkpoint(held.write, held.checkpoint, self._claims[writer])
        elif stored and not held.write.fetched:
            self._checkpoints.note_plain_save(held.write)
        return stored

    def abort(self, writer: str, lease: int) -> None:
        if held := self._writes[writer].pop(lease, None):
            self.pool.abort(held.write)

    def end_claims(self, writer: str, request: str) -> None:
        self._claims[writer].pop(request, None)

    def writers(self) -> set[str]:
        return set(self._writes)

    def is_writing(self) -> bool:
        return any(self._writes.values())

    def keep_only(self, writer: str, still_open: Iterable[OpenWrite]) -> None:
        """End the writer's other leases. Those of an earlier daemon keep their slots, but can only be aborted."""
        listed = {write.lease: write for write in still_open if write.pool_id == self.pool.pool_id}
        held = self._writes[writer]
        for lease in held.keys() - listed.keys():
            self.abort(writer, lease)
        for lease in listed.keys() - held.keys():
            theirs = np.isin(self._inherited, np.frombuffer(listed[lease].slots, np.intp))
            slots, self._inherited = self._inherited[theirs], self._inherited[~theirs]
            held[lease] = _Write(
                WriteLease(NO_KEYS, slots, np.arange(len(slots)), slots, False, 0, resets_seen=-1), None
            )
        self._claims.pop(writer, None)  # it may have finished requests while it could not say so

    def forget(self, writer: str) -> None:
        """The writer is dead."""
        self.keep_only(writer, [])
        del self._writes[writer]

    def free_inherited(self) -> None:
        """Every writer of the earlier daemon is dead, or has listed what it still writes."""
        if len(self._inherited):
            self.pool.slots.give_up(self._inherited)
            self._inherited = self._inherited[:0]
