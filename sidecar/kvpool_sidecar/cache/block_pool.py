"""One node's blocks: reserve, commit and pin them, and evict to make room.

A spare copy can be fetched again, but a last copy must be recomputed, so spare copies go first. Which copies are spare
is the policy's choice. What happens to blocks is queued as events, for `take_changes`.

The keys of a call are distinct, head of the prefix first. Every pin and every write must be ended exactly once.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kvpool.protocol.key_table import KeyTable, reserve_zeros
from kvpool.protocol.keys import Indices, Keys, Mask, leading
from kvpool.protocol.layout import SlotIds, SlotTable
from kvpool_common.api.defaults import DEFAULT_OWNER_THRESHOLD, DEFAULT_POLICY
from kvpool_common.policy import POLICIES
from kvpool_common.policy.base import Policy
from kvpool_sidecar.cache.admission import Admission
from kvpool_sidecar.cache.changes import Change, DemotionCause, Moved, Recalled, Removed, SlotChange, Stored, TakenOver
from kvpool_sidecar.cache.counts import BlockCounts
from kvpool_sidecar.cache.inventory import Snapshot
from kvpool_sidecar.cache.offers import Offer, Room
from kvpool_sidecar.cache.slots import NO_SLOTS, RECLAIMABLE, RETAINED, WRITING, Slots

_RESET_STEP = 1 << 16


class Origin(IntEnum):
    """Where a block came from, until an engine first loads it."""

    SAVED = 0
    PEER = 1
    TAKEN_OVER = 2
    DISK = 3
    PEER_DISK = 4


@dataclass(slots=True)
class Reservation:
    """The slots of one write, from `reserve` until `commit` or `abort`."""

    keys: Keys  # those that were admitted
    chain: SlotIds  # a pinned slot for each of them
    new: Indices  # the positions of the keys that were absent
    slots: SlotIds  # their slots, which the writer fills
    fetched: bool
    commits_seen: int
    resets_seen: int
    offer: Offer | None = None  # a row for each of `keys`, if they are being taken over
    origin: Origin = Origin.PEER  # if they are fetched


class BlockPool:
    def __init__(
        self,
        table: SlotTable,
        *,
        pool_id: int = 0,
        policy: Policy = POLICIES[DEFAULT_POLICY],
        index_type: type[KeyTable] = KeyTable,
        now: int = 1,
        emptied_at: int = 0,
    ) -> None:
        self.pool_id = pool_id
        self.slots = Slots(table, pool_id=pool_id, index_type=index_type, now=now)
        self.leaving = False  # if so, it takes no block in
        self.relies_on_peers = True  # if not, no block becomes a spare for being at a peer too
        self.counts = BlockCounts()
        self._changes: list[Change] = []
        self._origins = origins = reserve_zeros(self.slots.capacity, np.uint8)
        self._admission = Admission(self.slots, were_taken_over=lambda slots: origins.take(slots) == Origin.TAKEN_OVER)
        self._parents = reserve_zeros(self.slots.capacity, np.int32)  # as in `Snapshot`
        self.written_at = reserve_zeros(self.slots.capacity, np.int64)
        self.written_at[self.slots.ready()] = emptied_at + 1  # not known after a restart, so the earliest possible
        self._commits = self._resets = 0
        self.set_policy(policy, DEFAULT_OWNER_THRESHOLD)

    def set_policy(self, policy: Policy, owner_threshold: int) -> None:
        self.policy, self.owner_threshold = policy, owner_threshold
        if not policy.has_spares and self.slots.count(RECLAIMABLE):
            self.slots.merge_classes()  # with no event: under one class, a block's class means nothing

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def has(self, keys: Keys) -> Mask:
        return self.slots.find(keys) >= 0

    def find_leading(self, keys: Keys) -> SlotIds:
        slots = self.slots.find(keys)
        return slots[: leading(slots >= 0)]

    def pin(self, keys: Keys) -> SlotIds:
        """Keep the leading keys that are here from being evicted, and return their slots."""
        slots = self.find_leading(keys)
        self.slots.pin(slots)
        return slots

    def unpin(self, slots: SlotIds, *, hit: bool = False) -> None:
        """Make the blocks the most recent of their class.

        `hit` says that an engine has loaded them. A block's first hit after it was fetched counts as a peer hit.
        """
        if hit:
            origins = self._origins.take(slots).tobytes()
            from_peers_disks = origins.count(Origin.PEER_DISK)
            from_peers = origins.count(Origin.PEER) + from_peers_disks
            self._origins[slots] = Origin.SAVED
            self._parents[slots[1:]] = slots[:-1] + 1
            self.counts.peer_hits += from_peers
            self.counts.local_hits += len(slots) - from_peers
            self.counts.disk_hits += origins.count(Origin.DISK) + from_peers_disks
        self.slots.unpin(slots)

    def reserve(self, keys: Keys, *, fetched: bool = False, retried: bool = False) -> Reservation:
        """Pin the resident blocks of a chain, and evict until the absent ones fit or nothing more can go.

        Saves that get no slot count as dropped, unless they will be `retried`.
        """
        chain = self.slots.find(keys[: self.slots.capacity])
        new = (chain < 0).nonzero()[0]
        absent = len(new)
        if len(keys) > len(chain):
            absent += int(np.count_nonzero(~self.has(keys[len(chain) :])))
        if len(new) < len(chain):
            self.slots.pin(chain[chain >= 0])
        slots = self._allocate(len(new)) if len(new) and not self.leaving else NO_SLOTS
        if len(slots) < len(new):
            chain, rest = np.split(chain, [new[len(slots)]])
            self.slots.unpin(rest[rest >= 0])
            new = new[: len(slots)]
        if not (fetched or retried):
            self.counts.dropped_saves += absent - len(slots)
        chain[new] = slots
        return Reservation(keys[: len(chain)], chain, new, slots, fetched, self._commits, self._resets)

    def reserve_offered(self, offer: Offer) -> Reservation:
        """Make room for as many leading blocks as are worth it. None of them may be here."""
        victims = self._admission.victims(offer)
        states = self.slots.states.take(victims)
        for block_class in (RECLAIMABLE, RETAINED):
            alike = victims[states == block_class]
            self._record(Removed(alike, self.slots.keys.take(alike, 0), block_class))
        self.slots.unpublish(victims)
        slots = self.slots.begin_writes(len(offer.keys))
        offer = offer.part(slice(len(slots)))
        return Reservation(offer.keys, slots, np.arange(len(slots)), slots, True, self._commits, self._resets, offer)

    def adopt(self, offer: Offer) -> Mask:
        """Let the copies that are here stand in for a leaving pool's retained blocks, and say which those are."""
        found = self.slots.find(offer.keys)
        slots, used_at = found[found >= 0], offer.used_at[found >= 0]
        stamps, spares = self.slots.stamps.take(slots), self.slots.states.take(slots) == RECLAIMABLE
        requeued = (stamps != 0) & (spares | (used_at > stamps))  # a leased block gets its place when the lease ends
        self.slots.pin(slots[requeued])
        self.promote(slots[spares])
        self._record(TakenOver(slots[spares], np.ones(np.count_nonzero(spares), bool), 0))
        if requeued.any():
            self.slots.unpin_as_of(slots[requeued], np.maximum(stamps, used_at)[requeued])
        return found >= 0

    def room(self) -> Room:
        return self._admission.room()

    def snapshot(self) -> Snapshot:
        """Of a pool that is leaving."""
        states, stamps, parents = self.slots.states.copy(), self.slots.stamps.copy(), self._parents.copy()
        return Snapshot(self.slots.clock, self.slots.keys, states, stamps, self.written_at, parents)

    def commit(self, write: Reservation) -> int:
        """Publish the written blocks, unpin the chain, and return how many leading keys are now here."""
        if write.resets_seen != self._resets or (write.offer and self.leaving):
            self.abort(write)
            return 0
        if write.offer:
            return self._take_over(write.slots, write.offer)
        if write.commits_seen != self._commits:
            self._yield_to_earlier_writers(write)
        if len(write.slots):
            block_class = RECLAIMABLE if write.fetched and self.policy.has_spares else RETAINED
            self.slots.publish(write.slots, write.keys.take(write.new, 0), block_class)
            self._origins[write.slots] = write.origin if write.fetched else Origin.SAVED
            self._commits += 1
        self._parents[write.chain[1:]] = write.chain[:-1] + 1
        here = self.slots.states.take(write.chain) >= RETAINED  # a resident block may have been withdrawn meanwhile
        stored = write.slots
        if not write.fetched:
            stored = self.policy.retained_by_save(chain=write.chain[here], new=write.slots)
            assert len(stored) >= len(write.slots), "a policy reports every new block"
            self.promote(stored)
        self._record(Stored(stored, len(write.slots), write.fetched, len(write.chain)))
        self.slots.unpin(write.chain)
        return leading(here)

    def abort(self, write: Reservation) -> None:
        self.slots.give_up(write.slots)
        self.slots.unpin(np.delete(write.chain, write.new))

    def finished_sending(self, keys: Keys) -> None:
        """A decode engine has pulled these blocks, so another node has them."""
        slots = self.slots.find(self.policy.spares_after_sending(keys))
        self.demote(slots[slots >= 0], DemotionCause.FINISHED_SENDING)

    def promote(self, slots: SlotIds) -> None:
        self._record(Moved(self.slots.move(slots, RETAINED), None))

    def demote(self, slots: SlotIds, cause: DemotionCause) -> None:
        if self.relies_on_peers:
            self._record(Moved(self.slots.move(slots, RECLAIMABLE), cause))

    def withdraw(self, slots: SlotIds) -> None:
        """Remove the keys of ready slots at once. Pins on them run on, with the right bytes."""
        self._record(Removed(slots, self.slots.keys.take(slots, 0), None))
        self.slots.unpublish(slots)

    def recall(self, keys: Keys) -> None:
        self._changes.append(Recalled(keys))

    def reset(self) -> None:
        """Withdraw every block, and void the open writes."""
        self._resets += 1
        for start in range(0, self.slots.capacity, _RESET_STEP):
            self.withdraw(self.slots.ready(start, start + _RESET_STEP))

    def unfinished_writes(self) -> SlotIds:
        return np.flatnonzero(self.slots.states == WRITING)

    def _record(self, change: SlotChange) -> None:
        if len(change.slots):
            self.counts.add(change)
            self._changes.append(change)

    def _allocate(self, count: int) -> SlotIds:
        for block_class in (RECLAIMABLE, RETAINED):
            lacking = count - self.slots.free_count
            if lacking > 0 and self.slots.count(block_class):
                victims = self.slots.evict(block_class, lacking)
                self._record(Removed(victims, self.slots.keys.take(victims, 0), block_class))
        slots = self.slots.begin_writes(count)
        self.written_at[slots], self._parents[slots] = self.slots.clock, 0
        return slots

    def _take_over(self, slots: SlotIds, offer: Offer) -> int:
        """Return how many blocks are new. The others were saved or fetched while they were on their way."""
        late = self.has(offer.keys)
        self.slots.give_up(slots[late])
        slots, offer = slots[~late], offer.part(~late)
        if len(slots):
            retained = offer.retained | (not self.policy.has_spares)
            self.slots.publish(slots[retained], offer.keys[retained], RETAINED)
            self.slots.publish(slots[~retained], offer.keys[~retained], RECLAIMABLE)
            self._origins[slots], self._parents[slots], self.written_at[slots] = Origin.TAKEN_OVER, 0, offer.written_at
            self._commits += 1
            self._record(TakenOver(slots, retained, len(slots)))
            self.slots.unpin_as_of(slots, offer.used_at)
        return len(slots)

    def _yield_to_earlier_writers(self, write: Reservation) -> None:
        """Where another write published the same key first, use its slot and give up this one."""
        theirs = self.slots.find(write.keys.take(write.new, 0))
        late = theirs >= 0
        if np.count_nonzero(late):
            self.slots.give_up(write.slots[late])
            self.slots.pin(theirs[late])
            write.chain[write.new[late]] = theirs[late]
            write.new, write.slots = write.new[~late], write.slots[~late]
