"""One node's blocks under a reclaim policy.

A spare copy can be fetched again, but a last copy must be recomputed, so spare copies go first. The policies differ
only in which copies they call spare. This module does no I/O and reads no clock: the sidecar, the simulator and the
property tests run the same code.

The keys of a call are distinct, head of the prefix first. Every lease must be ended exactly once.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from kvpool.protocol.key_table import KeyTable, reserve_zeros
from kvpool.protocol.keys import Indices, Keys, Mask, leading
from kvpool.protocol.layout import SlotTable
from kvpool_common.api.reports import Hint, OwnerCounts, Report
from kvpool_common.policy import DEFAULT_OWNER_THRESHOLD, Policy
from kvpool_sidecar.cache.changes import ChangeQueue
from kvpool_sidecar.cache.slots import NO_SLOTS, RECLAIMABLE, RETAINED, WRITING, Groundwork, Slots

Foretell = Callable[[int], None] | None

_RESET_STEP = 1 << 16


class Cause(StrEnum):
    """Why a block was demoted."""

    FINISHED_SENDING = "finished_sending"
    OWNER_COUNT = "owner_count"
    NEW_KEEPER = "new_keeper"


@dataclass(slots=True)
class Counts:
    """In blocks. They outlive a pool that is carved again."""

    saved: int = 0
    dropped_saves: int = 0
    fetched: int = 0
    local_hits: int = 0
    peer_hits: int = 0
    promoted: int = 0
    checkpoints_admitted: int = 0
    checkpoints_withdrawn: int = 0
    checkpoint_hits: int = 0
    evicted: Counter[int] = field(default_factory=Counter)  # by class
    demoted: Counter[Cause] = field(default_factory=Counter)


@dataclass(slots=True)
class WriteLease:
    """A write lease. `chain` has a pinned slot for each admitted key; those at the positions `new` are unwritten."""

    keys: Keys
    chain: Indices
    new: Indices
    slots: Indices
    fetched: bool
    commits_seen: int
    resets_seen: int
    groundwork: Groundwork | None = None


class BlockPool:
    def __init__(
        self,
        table: SlotTable,
        *,
        pool_id: int = 0,
        policy: Policy = Policy.TWO_CLASS,
        counts: Counts | None = None,
        index_type: type[KeyTable] = KeyTable,
    ) -> None:
        self.pool_id = pool_id
        self.slots = Slots(table, pool_id=pool_id, index_type=index_type)
        self.changes = ChangeQueue(self.slots)
        self.counts = counts or Counts()
        self._unused_fetches = reserve_zeros(self.slots.capacity, np.bool_)
        self._commits = self._resets = 0
        self.set_policy(policy, DEFAULT_OWNER_THRESHOLD)

    def set_policy(self, policy: Policy, owner_threshold: int) -> None:
        self.policy, self._owner_threshold = policy, owner_threshold
        if policy is Policy.LRU and self.slots.count(RECLAIMABLE):
            self.slots.merge_classes()

    def has(self, keys: Keys) -> Mask:
        return self.slots.find(keys) >= 0

    def pin(self, keys: Keys) -> Indices:
        """Lease the leading keys that are here, and return their slots."""
        slots = self.slots.find(keys)
        slots = slots[: leading(slots >= 0)]
        self.slots.pin(slots)
        return slots

    def release(self, slots: Indices, *, hit: bool = False) -> None:
        """End a read lease, which refreshes the blocks and leaves their class alone."""
        if hit:
            from_peers = int(np.count_nonzero(self._unused_fetches.take(slots)))
            self._unused_fetches[slots] = False
            self.counts.peer_hits += from_peers
            self.counts.local_hits += len(slots) - from_peers
        self.slots.unpin(slots)

    def reserve(self, keys: Keys, *, fetched: bool = False, retried: bool = False) -> WriteLease:
        """Set the resident blocks of a chain aside, and evict until the absent ones fit or nothing more can go.

        Saves that get no slot count as dropped, unless they will be `retried`.
        """
        chain = self.slots.find(keys[: self.slots.capacity])
        new = (chain < 0).nonzero()[0]
        absent = len(new) + (int(np.count_nonzero(~self.has(keys[len(chain) :]))) if len(keys) > len(chain) else 0)
        if len(new) < len(chain):
            self.slots.pin(chain[chain >= 0])
        slots = self._allocate(len(new)) if len(new) else NO_SLOTS
        if len(slots) < len(new):
            chain, rest = np.split(chain, [new[len(slots)]])
            self.slots.unpin(rest[rest >= 0])
            new = new[: len(slots)]
        if not (fetched or retried):
            self.counts.dropped_saves += absent - len(slots)
        chain[new] = slots
        return WriteLease(keys[: len(chain)], chain, new, slots, fetched, self._commits, self._resets)

    def prepare(self, write: WriteLease) -> None:
        """Use the time of the writer's copy to shorten its commit. This changes no outcome."""
        if len(write.slots):
            write.groundwork = self.slots.prepare(write.slots, write.keys.take(write.new, 0))

    def commit(self, write: WriteLease, foretell: Foretell = None) -> int:
        """Publish the written blocks, end the lease, and return how many leading keys are now here.

        `foretell` gets that number as soon as the table has the blocks, which is before most of the work.
        """
        if write.resets_seen != self._resets:
            self.abort(write)
            return 0
        if write.commits_seen != self._commits:
            write.groundwork = None
            self._yield_to_earlier_writers(write)
        if len(write.slots):
            spare = write.fetched and self.policy is not Policy.LRU
            keys = write.keys.take(write.new, 0)
            self.slots.publish(write.slots, keys, RECLAIMABLE if spare else RETAINED, write.groundwork)
        here = self.slots.states.take(write.chain) >= RETAINED  # a resident block may have been withdrawn meanwhile
        stored = leading(here)
        if foretell:
            foretell(stored)
        if len(write.slots):
            self._take_in(write)
        if self.policy is Policy.KEEPER and not write.fetched:
            kept = write.chain[here]
            self.counts.promoted += self.slots.move(kept, RETAINED)
            self.changes.note_insertion(kept, saved=True)
        else:
            self.changes.note_insertion(write.slots, saved=not write.fetched)
        self.slots.unpin(write.chain)
        return stored

    def abort(self, write: WriteLease) -> None:
        self.slots.give_up(write.slots)
        self.slots.unpin(np.delete(write.chain, write.new))

    def demote(self, keys: Keys) -> None:
        """Another node has these blocks: what `finished_sending` means."""
        if self.policy is Policy.TWO_CLASS:
            slots = self.slots.find(keys)
            self.counts.demoted[Cause.FINISHED_SENDING] += self.slots.move(slots[slots >= 0], RECLAIMABLE)

    def apply_owner_counts(self, report: Report, counts: OwnerCounts) -> None:
        if len(counts) != len(report.saved):
            raise ValueError(f"{len(counts)} owner counts came for {len(report.saved)} saved blocks")
        if self.policy is Policy.TWO_CLASS and len(crowded := report.saved[counts >= self._owner_threshold]):
            slots = self._unchanged(crowded, report.number)
            self.counts.demoted[Cause.OWNER_COUNT] += self.slots.move(slots, RECLAIMABLE)

    def apply_hint(self, hint: Hint) -> None:
        if self.policy is not Policy.KEEPER:
            return
        slots = self._unchanged(hint.keys, hint.seen)
        if hint.promote:
            self.counts.promoted += self.slots.move(slots, RETAINED)
        else:
            self.counts.demoted[Cause.NEW_KEEPER] += self.slots.move(slots, RECLAIMABLE)

    def withdraw(self, slots: Indices) -> None:
        """Remove the keys of ready slots at once. Leases on them run on, with the right bytes."""
        self.changes.note_removal(slots)
        self.slots.unpublish(slots)

    def reset(self) -> None:
        """Withdraw every block, and void the open writes."""
        self._resets += 1
        for start in range(0, self.slots.capacity, _RESET_STEP):
            self.withdraw(self.slots.ready(start, start + _RESET_STEP))

    def unfinished_writes(self) -> Indices:
        return np.flatnonzero(self.slots.states == WRITING)

    def _allocate(self, count: int) -> Indices:
        for block_class in (RECLAIMABLE, RETAINED):
            lacking = count - self.slots.free_count
            if lacking > 0 and len(victims := self.slots.evict(block_class, lacking)):
                self.changes.note_removal(victims)
                self.counts.evicted[block_class] += len(victims)
        return self.slots.begin_writes(count)

    def _take_in(self, write: WriteLease) -> None:
        self.slots.enlist(write.slots, write.groundwork)
        self._unused_fetches[write.slots] = write.fetched
        self._commits += 1
        if write.fetched:
            self.counts.fetched += len(write.slots)
        else:
            self.counts.saved += len(write.slots)

    def _yield_to_earlier_writers(self, write: WriteLease) -> None:
        """Where another write published the same key first, use its slot and give up this one."""
        theirs = self.slots.find(write.keys.take(write.new, 0))
        late = theirs >= 0
        if np.count_nonzero(late):
            self.slots.give_up(write.slots[late])
            self.slots.pin(theirs[late])
            write.chain[write.new[late]] = theirs[late]
            write.new, write.slots = write.new[~late], write.slots[~late]

    def _unchanged(self, keys: Keys, number: int) -> Indices:
        slots = self.slots.find(keys)
        slots = slots[slots >= 0]
        return slots[self.changes.unchanged_since(slots, number)]
