"""Who holds which lease on one carving of the pool. The caller passes the time.

A read lease may expire, so its holder checks afterwards. A write lease never does: it ends by commit, by abort, or
because its writer is proven dead.
"""

from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool.protocol.layout import SlotIds
from kvpool.protocol.messages import Checkpoint, OpenWrite
from kvpool_sidecar.cache.block_pool import BlockPool, Origin, Reservation
from kvpool_sidecar.cache.checkpoints import Checkpoints, Claims
from kvpool_sidecar.cache.offers import Offer

MAX_LEASES = 1 << 16  # read leases in all, and write leases of each holder. An engine has one or two for each request.


class HolderKind(Enum):
    ENGINE = auto()
    FETCH = auto()  # one fetch into this pool, or one piece that it takes over
    PEERS = auto()  # all who read from one start of the NIXL agent


class Holder(NamedTuple):
    """A lease is named by its holder and an id that the holder chooses, so each lease carries its pool id."""

    pool_id: int
    kind: HolderKind
    name: str  # tells holders of one kind apart


class _ReadLease(NamedTuple):
    slots: SlotIds
    expires: float


class _WriteLease(NamedTuple):
    reservation: Reservation
    checkpoint: Checkpoint | None


class TooManyLeases(ValueError):
    def __init__(self) -> None:
        super().__init__(f"{MAX_LEASES} leases are open, which is the limit. End some first.")


class Leases:
    """A holder is listed only while it has a lease or a claim."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool, self._checkpoints = pool, Checkpoints(pool)
        self._reads: dict[Holder, dict[Hashable, _ReadLease]] = {}
        self._read_count = 0
        self._writes: dict[Holder, dict[int, _WriteLease]] = {}
        self._claims: dict[Holder, Claims] = {}
        self._inherited = pool.unfinished_writes()  # from an earlier daemon, whose writers may live on

    def read(self, holder: Holder, lease: Hashable, keys: Keys, *, expires: float) -> SlotIds:
        """Lease the leading keys that are here, in place of an earlier lease of that id. No slots means no lease."""
        return self.read_slots(holder, lease, self.pool.find_leading(keys), expires=expires)

    def read_slots(self, holder: Holder, lease: Hashable, slots: SlotIds, *, expires: float) -> SlotIds:
        """Like `read`, for ready slots that the caller has just found."""
        if self._read_count >= MAX_LEASES:
            raise TooManyLeases
        self.pool.slots.pin(slots)
        self.release(holder, lease)
        if len(slots):
            self._reads.setdefault(holder, {})[lease] = _ReadLease(slots, expires)
            self._read_count += 1
        return slots

    def release(self, holder: Holder, lease: Hashable, *, used: bool = False) -> bool:
        """End a read lease, and return whether it had held until now.

        `used` says that the holder has copied the blocks. For an engine that is a hit. A peer counts its own hits.
        """
        held = self._reads.get(holder, {})
        if lease not in held:
            return False
        slots = held.pop(lease).slots
        self._read_count -= 1
        if not held:
            del self._reads[holder]
        if used:
            self._checkpoints.note_hits(slots)
        self.pool.unpin(slots, hit=used and holder.kind is HolderKind.ENGINE)
        return True

    def release_all(self, holder: Holder) -> None:
        for lease in list(self._reads.get(holder, ())):
            self.release(holder, lease)

    def expire(self, now: float) -> None:
        for holder, held in list(self._reads.items()):
            for lease in [lease for lease, read in held.items() if read.expires <= now]:
                self.release(holder, lease)

    def readers(self) -> set[Holder]:
        return set(self._reads)

    def write(
        self, holder: Holder, lease: int, keys: Keys, *, retried: bool = False, checkpoint: Checkpoint | None = None
    ) -> Reservation:
        held = self._writes.get(holder, {})
        if len(held) >= MAX_LEASES:
            raise TooManyLeases
        if lease in held:
            raise ValueError(f"Write lease {lease} is open already.")
        if checkpoint and (len(keys) != 1 or checkpoint.keep < 1):
            raise ValueError("A checkpoint is one block, and a request keeps at least one.")
        reservation = self.pool.reserve(keys, fetched=holder.kind is HolderKind.FETCH, retried=retried)
        self._writes.setdefault(holder, held)[lease] = _WriteLease(reservation, checkpoint)
        return reservation

    def write_offered(self, holder: Holder, lease: int, offer: Offer) -> Reservation:
        reservation = self.pool.reserve_offered(offer)
        self._writes.setdefault(holder, {})[lease] = _WriteLease(reservation, None)
        return reservation

    def commit(self, holder: Holder, lease: int, origin: Origin = Origin.PEER) -> int:
        """Return how many leading keys are now in the pool. An unknown lease stores nothing."""
        write = self._take_write(holder, lease)
        if write is None:
            return 0
        write.reservation.origin = origin
        stored = self.pool.commit(write.reservation)
        if stored and write.checkpoint:
            self._checkpoints.note_checkpoint(write.reservation, write.checkpoint, self._claims.setdefault(holder, {}))
        elif stored and not write.reservation.fetched:
            self._checkpoints.note_plain_save(write.reservation)
        return stored

    def abort(self, holder: Holder, lease: int) -> None:
        if write := self._take_write(holder, lease):
            self.pool.abort(write.reservation)

    def end_claims(self, holder: Holder, request: str) -> None:
        self._checkpoints.let_stand(self._claims.get(holder, {}).pop(request, {}))

    def writers(self) -> set[Holder]:
        """Return those who have a write lease, or a claim on a checkpoint."""
        return self._writes.keys() | self._claims.keys()

    def is_writing(self) -> bool:
        return bool(self._writes)

    def keep_only(self, holder: Holder, still_open: Iterable[OpenWrite]) -> None:
        """End the holder's other write leases. Those of an earlier daemon keep their slots, but can only be aborted."""
        listed = {write.lease: write for write in still_open if write.pool_id == self.pool.pool_id}
        known = set(self._writes.get(holder, ()))
        for lease in known - listed.keys():
            self.abort(holder, lease)
        for lease in listed.keys() - known:
            theirs = np.isin(self._inherited, np.frombuffer(listed[lease].slots, np.intp))
            slots, self._inherited = self._inherited[theirs], self._inherited[~theirs]
            void = Reservation(NO_KEYS, slots, np.arange(len(slots)), slots, False, commits_seen=0, resets_seen=-1)
            self._writes.setdefault(holder, {})[lease] = _WriteLease(void, None)
        for by_group in self._claims.pop(holder, {}).values():  # it may have finished them while it could not say so
            self._checkpoints.let_stand(by_group)

    def free_inherited(self) -> None:
        """Every writer of the earlier daemon is dead, or has listed what it still writes."""
        if len(self._inherited):
            self.pool.slots.give_up(self._inherited)
            self._inherited = self._inherited[:0]

    def _take_write(self, holder: Holder, lease: int) -> _WriteLease | None:
        held = self._writes.get(holder, {})
        write = held.pop(lease, None)
        if write and not held:
            del self._writes[holder]
        return write
