"""One fetch: cut the missing blocks of a chain into pieces, head first, and keep several of them under way.

Each owner is asked for two pieces at a time, so that one moves while the other is leased or confirmed. The next piece
goes to the owner with the shortest queue, so a faster owner gets more. Pieces shrink towards the end, because nothing
overlaps with the last one. Fetches that want the same piece share one read.

A fetch has no thread, and never waits. It holds a read lease on each block of its chain as soon as that is here, so
that it never evicts its own.
"""

import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Indices, Keys, leading
from kvpool.protocol.layout import Header
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.cache.block_pool import Origin
from kvpool_sidecar.cache.leases import Holder
from kvpool_sidecar.cache.slots import NO_SLOTS
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.fetch.piece import PieceRead
from kvpool_sidecar.fetch.queues import WINDOW_BYTES, WINDOW_PIECES, OwnerQueues
from kvpool_sidecar.fetch.routes import exclude_owner, first_choices, longest_runs
from kvpool_sidecar.fetch.source import Locations
from kvpool_sidecar.fetch.speeds import OwnerSpeeds
from kvpool_sidecar.local_pool import Leased, LocalPool

_PIECES_PER_OWNER = 2
_LARGEST_PIECE_BYTES = WINDOW_BYTES // _PIECES_PER_OWNER
_MOST_PIECE_BLOCKS = 8192
_OWNERS_COMPARED = 16
_PACE_SECONDS = 0.5  # after its first piece, which may have had to connect, until a fetch's pace says anything


class FetchProgress(NamedTuple):
    new: Leased  # the blocks by which the head of the chain has grown. With none, it says that the fetch goes on.
    arrived: int
    seconds_left: float


@dataclass(eq=False)
class FetchRequest:
    """Its maker may set `cancelled` at any time. A probe gets one piece, from an owner that was not asked lately."""

    pool_id: int
    keys: Keys
    on_progress: Callable[[FetchProgress], None]
    is_probe: bool = False
    cancelled: bool = False


class SharedByFetches(NamedTuple):
    pool: LocalPool
    counters: StatCounters
    queues: OwnerQueues
    speeds: OwnerSpeeds
    under_way: dict[bytes, PieceRead]  # by a piece's first key


class _Awaited(NamedTuple):
    positions: Indices
    read: PieceRead
    owner: int | None  # None if the read is another fetch's


class Chain:
    """`owners` has a row for each key that could be had. `wake` asks for a call of `advance`, from any thread."""

    def __init__(
        self,
        shared: SharedByFetches,
        request: FetchRequest,
        holder: Holder,
        header: Header,
        locations: Locations,
        owners: OwnerMasks,
        wake: Callable[[], None],
    ) -> None:
        self._pool, self._counters, self._queues, self._speeds, self._under_way = shared
        self._request, self._holder, self._header = request, holder, header
        self.locations, self._owners, self._wake = locations, owners, wake
        self._leases = itertools.count(1)
        self._slots, self._generations = np.full(len(owners), -1, np.intp), np.zeros(len(owners), np.uint64)
        self._awaited: list[_Awaited] = []
        self._served: Counter[int] = Counter()  # pieces, by owner
        self._told, self.arrived, self._over = 0, 0, False
        self._told_at = self._progress_at = time.monotonic()
        self._first_arrival: tuple[float, int] | None = None  # its time, and its blocks
        self._failing_since = math.inf  # time in a queue does not count
        self._unasked = self._hold(np.arange(len(owners)))

    @property
    def is_whole(self) -> bool:
        return bool((self._slots >= 0).all())

    def advance(self) -> bool:
        """Return whether the fetch goes on. For one thread at a time. Raises StalePool or TooManyLeases."""
        if self._request.cancelled:
            return False
        for awaited in [each for each in self._awaited if each.read.ended.done()]:
            self._take_in(awaited)
        while len(self._unasked) and len(self._awaited) < WINDOW_PIECES and self._ask_for_next_piece():
            pass
        if not self._awaited or time.monotonic() - self._progress_at >= deadlines.WHOLE_FETCH:
            return False
        self._tell_progress()
        return True

    def close(self) -> None:
        """Drop the pieces that have not begun, and leave the chain in order at those who served a part of it."""
        self._over = True
        if self._served.total() > 1:
            for owner in self._served:
                listed = (self._owners[:, owner // 64] >> np.uint64(owner % 64) & np.uint64(1)).nonzero()[0]
                self.locations.refresh(owner, self._request.keys.take(listed, 0), self._header)

    def _take_in(self, awaited: _Awaited) -> None:
        self._awaited = [each for each in self._awaited if each is not awaited]
        missing = self._hold(awaited.positions)
        if len(missing) < len(awaited.positions):
            self._progress_at, self._failing_since = time.monotonic(), math.inf
            self.arrived += len(awaited.positions) - len(missing)
            self._first_arrival = self._first_arrival or (self._progress_at, self.arrived)
            if awaited.owner is not None:
                self._served[awaited.owner] += 1
        if len(missing):
            self._unasked = np.union1d(missing, self._unasked)
            self._failing_since = min(self._failing_since, awaited.read.began)
            if awaited.owner is not None and not self._lacked_room(awaited.owner, awaited.positions, missing):
                # It may have lost only its tail, and an earlier piece may yet fail at another owner.
                exclude_owner(self._owners, awaited.owner, among=slice(missing[0], None))

    def _lacked_room(self, owner: int, asked: Indices, missing: Indices) -> bool:
        """A peer's disk is read through its pool, which may have had slots for only a part of the piece."""
        return len(missing) < len(asked) and self.locations.origin(owner) is Origin.PEER_DISK

    def _ask_for_next_piece(self) -> bool:
        """Return False if that must wait until another has ended."""
        keys = self._request.keys.take(self._unasked[:_MOST_PIECE_BLOCKS], 0)
        if time.monotonic() - self._failing_since >= deadlines.FETCH_PROGRESS:
            self._give_up_the_rest()
        elif theirs := self._under_way.get(keys[0].tobytes()):
            common = min(len(keys), len(theirs.keys))
            self._await(theirs, leading((keys[:common] == theirs.keys[:common]).all(1)), None)
        elif self._pool.has(self._holder.pool_id, keys[:1])[0]:
            self._unasked = self._hold(self._unasked)
        else:
            return self._ask_an_owner(keys)
        return True

    def _ask_an_owner(self, keys: Keys) -> bool:
        owner_count = int(np.bitwise_count(self._owners[self._unasked[0]]).sum())
        most = min(len(keys), max(1, _LARGEST_PIECE_BYTES // self._header.block_bytes))
        owners, length = longest_runs(first_choices(self._owners[self._unasked[:most]], self.locations.peer_disks))
        identity = self.locations.identity
        if self._request.is_probe:
            owners = [each for each in owners if self._speeds.is_due_for_probe(identity(each), time.monotonic())]
        if not owners:
            self._give_up_the_rest()
            return True
        asked = Counter(each.owner for each in self._awaited)
        some = random.sample(owners, min(len(owners), _OWNERS_COMPARED))
        free = [owner for owner in some if asked[owner] < _PIECES_PER_OWNER]
        if not free:
            return False
        owner = min(free, key=lambda each: self._queues.length(identity(each)))
        length = min(length, self._piece_blocks(owner, some))
        if not self._has_room_to_overlap(length):
            return False
        if not self.locations.is_usable(owner):
            exclude_owner(self._owners, owner)
            return True
        if self._request.is_probe:
            self._unasked = self._unasked[:length]
        # Where there is a second owner, a stalled one must leave time to try it.
        self._queue_read(keys[:length], owner, deadlines.FETCH_PROGRESS / min(owner_count, 2))
        return True

    def _has_room_to_overlap(self, blocks: int) -> bool:
        """Pieces reserve their slots in any order, and a later one must not take the last from an earlier one."""
        awaited = sum(len(each.positions) for each in self._awaited)
        return not awaited or awaited + blocks <= self._pool.unleased(self._holder.pool_id)

    def _piece_blocks(self, owner: int, owners: list[int]) -> int:
        identity, left = self.locations.identity, len(self._unasked) * self._header.block_bytes
        share = min(WINDOW_BYTES, left) // (_PIECES_PER_OWNER * len(owners))
        size = self._speeds.piece_bytes(identity(owner), share=share, beside=map(identity, owners), left=left)
        return max(1, size // self._header.block_bytes)

    def _queue_read(self, keys: Keys, owner: int, seconds: float) -> None:
        name, block_bytes, identity = keys[0].tobytes(), self._header.block_bytes, self.locations.identity(owner)
        read = PieceRead(self._pool, self._holder, next(self._leases), keys, self._is_wanted)

        def run() -> None:
            timing = self._speeds.begin(identity, time.monotonic())
            size = read.run(self.locations, owner, self._header, seconds) * block_bytes
            self._speeds.end(timing, size, time.monotonic())
            if not self.locations.is_usable(owner):
                self._speeds.forget(identity)
            if self.locations.origin(owner) is not Origin.DISK:
                self._counters.add(Stat.FETCHED_BYTES, size)
            del self._under_way[name]
            read.ended.set_result(None)

        if self._under_way.setdefault(name, read) is read:  # or else another fetch has just asked for it
            self._await(read, len(keys), owner)
            self._queues.add(identity, len(keys) * block_bytes, run)

    def _is_wanted(self) -> bool:
        return not (self._over or self._request.cancelled)

    def _await(self, read: PieceRead, length: int, owner: int | None) -> None:
        self._awaited.append(_Awaited(self._unasked[:length], read, owner))
        self._unasked = self._unasked[length:]
        read.ended.add_done_callback(lambda _: self._wake())

    def _give_up_the_rest(self) -> None:
        """The next block cannot be had, and nothing past a gap is of use."""
        self._awaited = [each for each in self._awaited if each.positions[0] < self._unasked[0]]
        self._unasked = NO_SLOTS

    def _hold(self, positions: Indices) -> Indices:
        """Lease the blocks at these positions that are here, and return the other positions."""
        keys = self._request.keys.take(positions, 0)
        leased = self._pool.read_present(self._holder, next(self._leases), keys, expires=math.inf)
        here = positions[leased.new]
        self._slots[here], self._generations[here] = leased.slots, leased.generations
        return np.delete(positions, leased.new)

    def _tell_progress(self) -> None:
        count, now = leading(self._slots[self._told :] >= 0), time.monotonic()
        if count or self._progress_at > self._told_at or now - self._told_at >= deadlines.FETCH_HEARTBEAT:
            new = slice(self._told, self._told + count)
            self._told, self._told_at = new.stop, now
            leased = Leased(count, self._slots[new], self._generations[new], NO_SLOTS)
            self._request.on_progress(FetchProgress(leased, self.arrived, self._seconds_left()))

    def _seconds_left(self) -> float:
        """By its owners' speeds, or by its own pace, which also shows queues and owners that are not measured."""
        left = self._owners[self._slots < 0]
        seconds = float(self._speeds.seconds(self.locations, left, self._header.block_bytes).sum())
        since, before = self._first_arrival or (self._progress_at, 0)
        if (elapsed := self._progress_at - since) >= _PACE_SECONDS:
            return max(seconds, len(left) * elapsed / (self.arrived - before))
        return seconds
