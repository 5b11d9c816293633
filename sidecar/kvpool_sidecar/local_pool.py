"""This pod's pool, as the daemon's threads share it. `LocalPool` is the only holder of the sidecar's lock.

Each method takes the lock, works on the pure classes of `cache`, and returns plain values. Nothing under the lock does
I/O, logs or calls back, so no caller waits for a disk, a socket or another machine.

The pool is carved again, under a new pool id, when an engine with another block size attaches. Whoever began work on
the old carving still names its pool id, and `_leases_on` refuses it with `StalePool`. That is the only such check.
"""

import copy
import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Indices, Keys, Mask
from kvpool.protocol.layout import Header, SlotIds
from kvpool.protocol.messages import Checkpoint, OpenWrite
from kvpool_common.api.defaults import DEFAULT_OWNER_THRESHOLD, DEFAULT_POLICY
from kvpool_common.api.reports import Hint, OwnerCounts, Report
from kvpool_common.policy import POLICIES
from kvpool_common.policy.base import Policy
from kvpool_common.process import steady_time_ns
from kvpool_sidecar.cache.block_pool import BlockPool, Origin
from kvpool_sidecar.cache.counts import BlockCounts
from kvpool_sidecar.cache.inventory import Inventory
from kvpool_sidecar.cache.leases import Holder, HolderKind, Leases
from kvpool_sidecar.cache.offers import Offer, Room
from kvpool_sidecar.cache.reports import ReportQueue
from kvpool_sidecar.cache.reset_times import ResetTimes
from kvpool_sidecar.cache.resets import EngineResets
from kvpool_sidecar.cache.slots import NO_SLOTS, RECLAIMABLE, RETAINED
from kvpool_sidecar.cache.write_behind import Blocks, Due, WriteBehind


class StalePool(Exception):
    """The carving that a caller names is out of service, and all leases on it have ended."""


class ReportsLost(Exception):
    """Some changes went unrecorded, so the pool must be listed anew."""


@dataclass(slots=True)
class Leased:
    """A read lease has a slot for each of the `count` leading keys. Other leases have one for the keys at `new`."""

    count: int
    slots: SlotIds
    generations: NDArray[np.uint64]
    new: Indices


class Usage(NamedTuple):
    """The pool at one moment. All sizes are 0 until it is carved."""

    policy: str
    counts: BlockCounts
    block_bytes: int = 0
    capacity: int = 0
    free: int = 0
    leased: int = 0
    retained: int = 0
    reclaimable: int = 0


class LocalPool:
    """`header` describes the carving in service. It, `policy` and `leaving` may be read at any time."""

    def __init__(self, *, has_disk: bool = False) -> None:
        self.has_disk = has_disk
        self.disk_due = threading.Event()  # set when the disk has something to do
        self.header: Header | None = None
        self.policy = POLICIES[DEFAULT_POLICY]
        self.leaving = False
        self.changed = threading.Event()  # set when there is something to report
        self._lock = threading.Lock()
        self._owner_threshold = DEFAULT_OWNER_THRESHOLD
        self._counts = BlockCounts()
        self._leases: Leases | None = None
        self._reports: ReportQueue | None = None
        self._write_behind: WriteBehind | None = None
        self._resets = EngineResets()  # the pool is not carved again while an engine is attached
        self._slow_for: set[str] = set()  # the engines for which peers are too slow
        self._reset_times = ResetTimes()
        self._inventory = Inventory()

    def now(self) -> int:
        """In nanoseconds since 1970, so that stamps outlive a restart."""
        return steady_time_ns()

    # The carving.

    def put_in_service(self, header: Header, blocks: BlockPool) -> None:
        """From now on, only this class may touch `blocks`."""
        leases, write_behind = Leases(blocks), WriteBehind(blocks) if self.has_disk else None
        with self._lock:
            assert self._leases is None, "the earlier carving is out of service"
            blocks.counts, blocks.leaving = self._counts, self.leaving
            blocks.set_policy(self.policy, self._owner_threshold)
            self.header, self._leases, self._write_behind = header, leases, write_behind
        self.changed.set()

    def take_out_of_service(self, *, even_if_writing: bool = False) -> bool:
        """Return False, and change nothing, while a write lease is open. After True, the slot table is left alone."""
        with self._lock:
            leases = self._leases  # outlives the lock, since freeing it unmaps the index
            if leases and leases.is_writing() and not even_if_writing:
                return False
            self.header = self._leases = self._reports = self._write_behind = None
        return True

    def set_policy(self, policy: Policy, owner_threshold: int) -> None:
        with self._lock:
            self.policy, self._owner_threshold = policy, owner_threshold
            if self._leases:
                self._leases.pool.set_policy(policy, owner_threshold)

    def reset(self) -> None:
        with self._lock:
            self._reset_all(self._latest_time())

    def usage(self) -> Usage:
        with self._lock:
            counts = copy.deepcopy(self._counts)
            if self._leases is None or self.header is None:
                return Usage(self.policy.name, counts)
            slots = self._leases.pool.slots
            return Usage(
                self.policy.name,
                counts,
                block_bytes=self.header.block_bytes,
                capacity=slots.capacity,
                free=slots.free_count,
                leased=slots.leased_count,
                retained=slots.count(RETAINED),
                reclaimable=slots.count(RECLAIMABLE),
            )

    # Engines.

    def attach(self, engine: Holder) -> None:
        with self._lock:
            self._resets.attach(engine.name)

    def detach(self, engine: Holder) -> None:
        """End its read leases."""
        with self._lock:
            self._leases_on(engine.pool_id).release_all(engine)
            self._note_peers_slow(engine, False)
            self._resets.leave_out(engine.name)

    @property
    def engines(self) -> int:
        return self._resets.engines

    @property
    def peers_are_slow(self) -> bool:
        return bool(self._slow_for)

    def note_peers_slow(self, engine: Holder, slow: bool) -> None:
        with self._lock:
            self._note_peers_slow(engine, slow)

    def retire(self, engine: Holder) -> None:
        with self._lock:
            self._resets.leave_out(engine.name)

    def reset_for(self, engine: Holder) -> None:
        with self._lock:
            leases = self._leases_on(engine.pool_id)
            self._note_reset(self._latest_time())
            if self._resets.reset(engine.name, leases.pool):
                self._reset_times.note_emptied()
            self._pass_changes_on(leases)

    def withdraw(self, engine: Holder, keys: Keys) -> None:
        with self._lock:
            leases = self._leases_on(engine.pool_id)
            slots = leases.pool.slots.find(keys)
            leases.pool.withdraw(slots[slots >= 0])
            self._pass_changes_on(leases)

    # Reading.

    def has(self, pool_id: int, keys: Keys) -> Mask:
        with self._lock:
            return self._leases_on(pool_id).pool.has(keys)

    def read(self, holder: Holder, lease: Hashable, keys: Keys, *, expires: float) -> Leased:
        """Lease the leading keys that are here, in place of an earlier lease of that id."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            slots = leases.read(holder, lease, keys, expires=expires)
            return Leased(len(slots), slots, leases.pool.slots.generations.take(slots), NO_SLOTS)

    def read_present(self, holder: Holder, lease: Hashable, keys: Keys, *, expires: float) -> Leased:
        """Lease all of the keys that are here, leading or not."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            found = leases.pool.slots.find(keys)
            present = (found >= 0).nonzero()[0]
            slots = leases.read_slots(holder, lease, found[present], expires=expires)
            return Leased(len(slots), slots, leases.pool.slots.generations.take(slots), present)

    def release(self, holder: Holder, lease: Hashable, *, used: bool = False) -> bool:
        """Return whether the lease had held until now. `used` says that the holder has copied the blocks."""
        with self._lock:
            held = self._leases_on(holder.pool_id).release(holder, lease, used=used)
            self._wake_disk()
            return held

    def release_all(self, holder: Holder) -> None:
        with self._lock:
            self._leases_on(holder.pool_id).release_all(holder)

    def expire_reads(self, now: float) -> None:
        with self._lock:
            if self._leases:
                self._leases.expire(now)

    def readers(self) -> set[Holder]:
        with self._lock:
            return self._leases.readers() if self._leases else set()

    # Writing.

    def unleased(self, pool_id: int) -> int:
        """Count the slots that a write could get."""
        with self._lock:
            slots = self._leases_on(pool_id).pool.slots
            return slots.capacity - slots.leased_count

    def write(
        self, holder: Holder, lease: int, keys: Keys, *, retried: bool = False, checkpoint: Checkpoint | None = None
    ) -> Leased:
        """Lease slots for the absent keys, as far as they fit, and hold the present ones."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            write = leases.write(holder, lease, keys, retried=retried, checkpoint=checkpoint)
            self._pass_changes_on(leases)
            return Leased(len(write.chain), write.slots, leases.pool.slots.generations.take(write.slots), write.new)

    def commit(self, holder: Holder, lease: int) -> int:
        """Publish the written blocks, and return how many leading keys are now here."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            stored = leases.commit(holder, lease)
            self._pass_changes_on(leases)
            return stored

    def commit_and_read(self, holder: Holder, lease: int, keys: Keys, *, expires: float, origin: Origin) -> None:
        """Commit, and turn the lease into a read lease on `keys` before anything can evict them."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            leases.commit(holder, lease, origin)
            self._pass_changes_on(leases)
            leases.read(holder, lease, keys, expires=expires)

    def abort(self, holder: Holder, lease: int) -> None:
        """Call this only once nothing can write to the lease's slots any more."""
        with self._lock:
            self._leases_on(holder.pool_id).abort(holder, lease)

    def finished_sending(self, holder: Holder, keys: Keys) -> None:
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            leases.pool.finished_sending(keys)
            self._pass_changes_on(leases)

    def end_claims(self, holder: Holder, request: str) -> None:
        with self._lock:
            self._leases_on(holder.pool_id).end_claims(holder, request)

    def writers(self) -> set[Holder]:
        with self._lock:
            return self._leases.writers() if self._leases else set()

    def keep_only_writes(self, holder: Holder, still_open: Iterable[OpenWrite]) -> None:
        """For a holder that has listed its open writes, or is proven dead and so has none."""
        with self._lock:
            self._leases_on(holder.pool_id).keep_only(holder, still_open)

    def free_inherited_writes(self) -> None:
        """Every writer of the earlier daemon is dead, or has listed what it still writes."""
        with self._lock:
            if self._leases:
                self._leases.free_inherited()

    # Hand-over. No block that was written before a pool's last reset leaves or enters that pool this way.

    @property
    def reset_at(self) -> int:
        return self._reset_times.reset_at

    @property
    def emptied_at(self) -> int:
        return self._reset_times.emptied_at

    @property
    def follows_resets(self) -> bool:
        return self._reset_times.following_since is not None

    def keep_reset_times_in(self, cells: NDArray[np.int64]) -> None:
        """`cells` outlive this process."""
        with self._lock:
            self._reset_times = ResetTimes(cells.clip(0, self.now(), out=cells))

    def hear_of_reset(self, at: int) -> bool:
        """`at` is the other pods' latest reset. Return whether this pool had missed it, and is now reset too."""
        with self._lock:
            missed = self._reset_times.hear(at, now=self.now(), leaving=self.leaving)
            if missed:
                self._reset_all(at)
            return missed

    def begin_provisional(self) -> None:
        """The pool takes blocks over, though no engine has attached."""
        with self._lock:
            self._reset_times.begin_provisional(self.now())

    def end_provisional(self, *, keep_blocks: bool) -> None:
        with self._lock:
            if self._reset_times.is_provisional and not keep_blocks:
                self._drop_blocks()
            self._reset_times.end_provisional()

    def begin_leaving(self) -> None:
        """Take no more blocks in."""
        with self._lock:
            self.leaving = True
            self._reset_times.follow(self.now())
            if self._leases:
                self._leases.pool.leaving = True

    def inventory(self, pool_id: int) -> Offer:
        """For one thread, once the pool is leaving."""
        with self._lock:
            snapshot = self._leases_on(pool_id).pool.snapshot()
        return self._inventory.list(snapshot, reset_at=self.reset_at)

    def room(self, pool_id: int) -> Room:
        with self._lock:
            return self._leases_on(pool_id).pool.room()._replace(reset_at=self.reset_at)

    def adopt(self, pool_id: int, offer: Offer) -> Mask:
        with self._lock:
            leases = self._leases_on(pool_id)
            held = leases.pool.adopt(offer)
            self._pass_changes_on(leases)
            return held

    def write_offered(self, holder: Holder, lease: int, offer: Offer) -> tuple[Indices, SlotIds]:
        """Lease slots for the absent blocks, as far as they are worth it. Return their positions and their slots."""
        with self._lock:
            leases = self._leases_on(holder.pool_id)
            wanted = np.flatnonzero(~leases.pool.has(offer.keys) & (offer.written_at > self.reset_at))
            write = leases.write_offered(holder, lease, offer.part(wanted[: 0 if self.leaving else None]))
            self._pass_changes_on(leases)
            return wanted[: len(write.slots)], write.slots

    # Writing to the disk. Nor does such a block reach that.

    def scan_for_disk(self, pool_id: int) -> Due | None:
        """Return None if nothing has changed. It reads the whole table, and so does that without the lock."""
        with self._lock:
            write_behind = self._write_behind_on(pool_id)
        return write_behind.scan() if write_behind.changed else None

    def examine_for_disk(self, pool_id: int, due: Due) -> Blocks:
        with self._lock:
            return self._write_behind_on(pool_id).examine(due, reset_at=self.reset_at)

    def look_up_for_disk(self, pool_id: int, offer: Offer) -> Blocks:
        with self._lock:
            return self._write_behind_on(pool_id).look_up(offer.keys, offer.used_at)

    def still_holds(self, pool_id: int, blocks: Blocks) -> Mask:
        with self._lock:
            return self._write_behind_on(pool_id).still_holds(blocks, reset_at=self.reset_at)

    def would_outrun_disk(self, pool_id: int, keys: Keys) -> bool:
        with self._lock:
            return self._write_behind_on(pool_id).would_outrun(keys)

    def take_missed(self, pool_id: int) -> tuple[Keys, int]:
        with self._lock:
            return self._write_behind_on(pool_id).take_missed()

    def take_withdrawn(self) -> list[Keys]:
        with self._lock:
            return self._write_behind.take_withdrawn() if self._write_behind else []

    # Reporting to the directory.

    def start_reports(self) -> int | None:
        """List the pool anew, and follow its changes. Return its pool id, or None if it is not carved."""
        with self._lock:
            if self._leases is None:
                return None
            self._reports = ReportQueue(self._leases.pool)
            return self._leases.pool.pool_id

    def stop_reports(self) -> None:
        with self._lock:
            self._reports = None

    def take_report(self, pool_id: int) -> tuple[Report | None, bool]:
        """Return the next report, if there is anything to say, and whether there is more."""
        with self._lock:
            reports = self._reports_on(pool_id)
            return reports.take() if reports.pending else None, reports.pending

    def apply_owner_counts(self, pool_id: int, report: Report, counts: OwnerCounts) -> None:
        with self._lock:
            self._reports_on(pool_id).apply_owner_counts(report, counts)
            self._pass_changes_on(self._leases_on(pool_id))

    def apply_hint(self, pool_id: int, hint: Hint) -> None:
        with self._lock:
            self._reports_on(pool_id).apply_hint(hint)
            self._pass_changes_on(self._leases_on(pool_id))

    # Under the lock.

    def _leases_on(self, pool_id: int) -> Leases:
        if self._leases is None or self._leases.pool.pool_id != pool_id:
            raise StalePool
        self._leases.pool.slots.advance(self.now())
        return self._leases

    def _write_behind_on(self, pool_id: int) -> WriteBehind:
        self._leases_on(pool_id)
        assert self._write_behind is not None, "only a disk asks"
        return self._write_behind

    def _note_peers_slow(self, engine: Holder, slow: bool) -> None:
        self._slow_for = self._slow_for | {engine.name} if slow else self._slow_for - {engine.name}
        self._leases_on(engine.pool_id).pool.relies_on_peers = not self._slow_for

    def _latest_time(self) -> int:
        return max(self.now(), self._leases.pool.slots.clock if self._leases else 0)

    def _reset_all(self, at: int) -> None:
        self._note_reset(at)
        self._drop_blocks()
        self._reset_times.note_emptied()

    def _drop_blocks(self) -> None:
        if self._leases:
            self._leases.pool.reset()
            self._pass_changes_on(self._leases)

    def _note_reset(self, at: int) -> None:
        leases = self._leases
        self._reset_times.note_reset(at)
        self.changed.set()  # the directory tells the pods that follow resets
        self.disk_due.set()
        if leases and self.leaving:
            # Any block may have been offered already. Takers must not find it, nor keep what they are reading.
            leases.pool.reset()
            for reader in leases.readers():
                if reader.kind is HolderKind.PEERS:
                    leases.release_all(reader)

    def _reports_on(self, pool_id: int) -> ReportQueue:
        self._leases_on(pool_id)
        if self._reports is None or self._reports.overflowed:
            raise ReportsLost
        return self._reports

    def _wake_disk(self) -> None:
        if self._write_behind and self._write_behind.needs_scan and not self.disk_due.is_set():
            self.disk_due.set()

    def _pass_changes_on(self, leases: Leases) -> None:
        changes = leases.pool.take_changes()
        if changes and self._write_behind:
            self._write_behind.follow(changes)
            self._wake_disk()
        if changes and self._reports:
            self._reports.follow(changes)
            if not self.changed.is_set() and (self._reports.pending or self._reports.overflowed):
                self.changed.set()
