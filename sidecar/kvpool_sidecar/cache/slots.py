"""The life of a slot: free, writing, ready in one of two classes, free again. No policy, no I/O and no clock.

The slot table is the truth, and a kill can come between any two statements. So a row turns ready only once its key
and check are in place, and stops being ready before anything else about it changes.

A block's stamp is the time of its last use, in nanoseconds, so that pools can compare the ages of their blocks. The
owner moves `clock` on. Each stamp adds a nanosecond to it, so the order is right even if nobody does.

Invariants:
- A ready slot is in the index. If no lease holds it, it is also in its class's queue; otherwise in neither queue.
- A slot is on the free stack only if it is free and no lease holds it.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.key_table import KeyTable, reserve_zeros, whole
from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import SlotIds, SlotTable
from kvpool_sidecar.cache.recency import RecencyQueue, Stamps

FREE, WRITING, RETAINED, RECLAIMABLE = range(4)
NO_SLOTS: SlotIds = np.empty(0, np.intp)

_REBUILD_STEP = 1 << 14
_ODD = np.uint64(0xD6E8FEB86659FD93)


class DamagedTable(Exception):
    pass


class Slots:
    def __init__(self, table: SlotTable, *, pool_id: int, index_type: type[KeyTable] = KeyTable, now: int = 1) -> None:
        """Rebuild from `table`. Slots that were being written stay so until someone calls `give_up`."""
        self.keys, self.generations, self.stamps, self._checks, self.states = table
        self.capacity, self.clock = len(self.states), now
        self._whole_keys = whole(self.keys)
        self._salt = np.uint64(pool_id)
        self._leases = reserve_zeros(self.capacity, np.uint32)
        self._free = reserve_zeros(self.capacity, np.int32)
        self.free_count = self.leased_count = 0
        self.stamped = 0  # how often a block has got a new place in the order of eviction
        self._free_up((self.states == FREE).nonzero()[0][::-1])
        self.index = index_type(self.keys, expected=self.capacity)
        self._list_ready_rows()
        self.requeue()

    def advance(self, now: int) -> None:
        if now > self.clock:
            self.clock = now

    def count(self, block_class: int) -> int:
        return self._spares if block_class == RECLAIMABLE else len(self.index) - self._spares

    def find(self, keys: Keys) -> SlotIds:
        """Return each key's slot, or -1."""
        return self.index.find(keys)

    def pin(self, slots: SlotIds) -> None:
        leases = self._leases.take(slots)
        self.leased_count += len(slots) - int(np.count_nonzero(leases))
        self._leases[slots] = leases + 1
        self.stamps[slots] = 0

    def unpin(self, chain: SlotIds) -> None:
        """End one lease on each slot. The chain becomes the most recent, tail first, so that its head goes last."""
        leases = self._leases.take(chain)
        assert np.count_nonzero(leases) == len(chain), "a slot is unpinned once for each pin"
        leases -= 1
        self._leases[chain] = leases
        slots = (chain[leases == 0] if np.count_nonzero(leases) else chain)[::-1]
        self.leased_count -= len(slots)
        states = self.states.take(slots)
        listed = states.tobytes()
        for state in (RETAINED, RECLAIMABLE, FREE):
            if count := listed.count(state):
                alike = slots if count == len(slots) else slots[states == state]
                if state == FREE:
                    self._free_up(alike)
                else:
                    self._enqueue(alike, state)

    def unpin_as_of(self, slots: SlotIds, stamps: Stamps) -> None:
        """End the only lease on ready slots, as if they had last been used at `stamps`."""
        assert (self._leases.take(slots) == 1).all(), "no other lease would keep them off the queues"
        self._leases[slots] = 0
        self.leased_count -= len(slots)
        stamps, states = stamps.clip(1, self._next_stamps(1)[0]), self.states.take(slots)
        for state, queue in self._queues.items():
            queue.insert(slots, stamps, mine=states == state)
        self.stamps[slots] = stamps

    def oldest(self, block_class: int, count: int, *, where: Callable[[SlotIds], Mask] | None = None) -> SlotIds:
        """Return up to `count` of the slots that `evict` would free."""
        return self._queues[block_class].oldest(count, where=where)

    def evict(self, block_class: int, count: int) -> SlotIds:
        """Free up to `count` of the oldest slots that no lease holds. Their keys stay in the table for now."""
        victims = self._queues[block_class].pop(count)
        if block_class == RECLAIMABLE:
            self._spares -= len(victims)
        self._unlist(victims)
        self._free_up(victims)
        return victims

    def unpublish(self, slots: SlotIds) -> None:
        """Clear the keys of ready slots. Each becomes free when its last lease ends."""
        self._spares -= self.states.take(slots).tobytes().count(RECLAIMABLE)
        self._unlist(slots)
        self._free_up(slots[self._leases.take(slots) == 0])

    def begin_writes(self, count: int) -> SlotIds:
        """Take and pin up to `count` free slots, in rising order so that neighbours can be copied as one."""
        rest = max(0, self.free_count - count)
        slots = self._free[rest : self.free_count].astype(np.intp)
        self.free_count = rest
        slots.sort()
        self.generations[slots] += 1
        self.states[slots] = WRITING
        self._leases[slots] = 1
        self.leased_count += len(slots)
        return slots

    def publish(self, slots: SlotIds, keys: Keys, block_class: int) -> None:
        """Make written slots ready, so that they can be found and outlive a kill. They stay pinned."""
        assert self.states.take(slots).tobytes().count(WRITING) == len(slots), "only a slot being written is published"
        self._whole_keys[slots] = whole(keys)
        self._checks[slots] = self._checks_of(slots, keys)
        self.states[slots] = block_class
        if block_class == RECLAIMABLE:
            self._spares += len(slots)
        self.index.add(slots)

    def give_up(self, slots: SlotIds) -> None:
        """Free pinned slots that were being written, and that no process can write any more."""
        self.generations[slots] += 1
        self.states[slots] = FREE
        self.unpin(slots)

    def move(self, slots: SlotIds, block_class: int) -> SlotIds:
        """Put ready slots at the recent end of `block_class`, in their present order. Return those that moved."""
        slots = slots.compress(self.states.take(slots) != block_class)
        if len(slots):
            self.states[slots] = block_class
            self._spares += len(slots) if block_class == RECLAIMABLE else -len(slots)
            unpinned = slots[self._leases.take(slots) == 0]
            self._enqueue(unpinned[self.stamps.take(unpinned).argsort()], block_class)
        return slots

    def ready(self, start: int = 0, stop: int | None = None) -> SlotIds:
        return (self.states[start:stop] >= RETAINED).nonzero()[0] + start

    def merge_classes(self) -> None:
        self.states[self.states == RECLAIMABLE] = RETAINED
        self.requeue()

    def requeue(self) -> None:
        """Make both queues anew, in the order of the stamps in the table."""
        self._spares = int(np.count_nonzero(self.states == RECLAIMABLE))
        self._queues = {RETAINED: RecencyQueue(self.stamps), RECLAIMABLE: RecencyQueue(self.stamps)}
        slots = ((self.states >= RETAINED) & (self._leases == 0)).nonzero()[0]
        # A stamp of 0 wraps round to the recent end: that block was in use when the daemon died.
        slots = slots[(self.stamps.take(slots) - 1).view(np.uint64).argsort()]
        stamps = self.stamps.take(slots)
        undated = slots[(stamps <= 0) | (stamps >= self.clock)]  # the latter if the machine's clock was set back
        self.stamps[undated] = self._next_stamps(len(undated))
        for start in range(0, len(slots), _REBUILD_STEP):
            piece = slots[start : start + _REBUILD_STEP]
            stamps, states = self.stamps.take(piece), self.states.take(piece)
            for state, queue in self._queues.items():
                queue.append(piece[states == state], stamps[states == state], live=self.capacity)

    def _unlist(self, slots: SlotIds) -> None:
        self.states[slots] = FREE
        self._checks[slots] = 0
        self.stamps[slots] = 0
        self.index.remove(slots)

    def _enqueue(self, slots: SlotIds, block_class: int) -> None:
        if len(slots):
            self._queues[block_class].append(slots, self._next_stamps(len(slots)), live=self.count(block_class))

    def _next_stamps(self, count: int) -> Stamps:
        self.clock, self.stamped = self.clock + count, self.stamped + count
        return np.arange(self.clock - count, self.clock)

    def _free_up(self, slots: SlotIds) -> None:
        self._free[self.free_count : self.free_count + len(slots)] = slots
        self.free_count += len(slots)

    def _list_ready_rows(self) -> None:
        for start in range(0, self.capacity, _REBUILD_STEP):
            slots = self.ready(start, start + _REBUILD_STEP)
            checks = self._checks_of(slots, self.keys.take(slots, 0))
            damaged: Mask = (self.states.take(slots) > RECLAIMABLE) | (self._checks.take(slots) != checks)
            if damaged.any():
                raise DamagedTable(f"row {slots[damaged][0]} of its slot table is damaged")
            self.index.add(slots)
        self.pin((self.states == WRITING).nonzero()[0])

    def _checks_of(self, slots: SlotIds, keys: Keys) -> NDArray[np.uint32]:
        mixed = (keys[:, 0] + slots.view(np.uint64) + self._salt) * _ODD
        mixed = ((mixed >> 32) ^ mixed ^ keys[:, 1]) * _ODD
        checks: NDArray[np.uint32] = np.maximum(mixed.view(np.uint32)[1::2], 1)  # 0 marks a row that is not ready
        return checks
