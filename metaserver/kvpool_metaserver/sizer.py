"""Keep a sizing curve for each kind of member, apart from the thread that answers the sidecars.

That thread only queues their samples. If it queues more than can be worked off, the rest is left out.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvpool_common.api.sizing import Sizing
from kvpool_common.api.status import MemberStatus
from kvpool_common.api.uses import Uses
from kvpool_common.process import release_freed_memory
from kvpool_metaserver.directory.members import Kind
from kvpool_metaserver.sizing.advice import Circumstances, Traffic, advise
from kvpool_metaserver.sizing.capacity import Capacity, capacity_of
from kvpool_metaserver.sizing.curve import LATE_SECONDS, WINDOW_SECONDS, Curve
from kvpool_metaserver.sizing.held_back import HeldBack

MAX_QUEUED = 1 << 18  # hashes and calls
MAX_KINDS = 16

_SETTLE_SECONDS = 10.0  # the work for each batch grows with the stack, so batches are large
_ANSWER_SECONDS = 1.0  # for which an answer is given again


class Pools(NamedTuple):
    policy: str
    redundancy: float
    members: Mapping[Kind, Sequence[MemberStatus]]  # that have slots, and are not leaving

    @property
    def all_members(self) -> list[MemberStatus]:
        return [member for alike in self.members.values() for member in alike]


class Sizer:
    def __init__(self, pools: Callable[[], Pools], clock: Callable[[], float]) -> None:
        self._pools, self._clock = pools, clock
        self._queue_lock, self._work_lock = threading.Lock(), threading.Lock()
        self._queued: defaultdict[Kind, list[Uses]] = defaultdict(list)
        self._queued_size = 0
        self._resets: dict[Kind, float] = {}
        self._is_due = threading.Event()
        self._curves: dict[Kind, Curve] = {}
        self._capacities: dict[Kind, tuple[Capacity, float]] = {}  # with when it last had any
        self._unseen_at = -math.inf
        self._adopted = 0
        self._held_back = HeldBack()
        self._settled_at = clock()
        self._answer: tuple[float, Sizing | None] = -math.inf, None

    def add(self, kind: Kind, uses: Uses) -> None:
        with self._queue_lock:
            if self._queued_size < MAX_QUEUED:
                self._queued[kind].append(uses)
                self._queued_size += len(uses.hashes) + len(uses.calls)
            if self._queued_size >= MAX_QUEUED // 2:
                self._is_due.set()

    def note_reset(self, kind: Kind, at: float) -> None:
        """Every report repeats a member's last reset, so all but a recent one are known."""
        if self._clock() - at < LATE_SECONDS:
            with self._queue_lock:
                self._resets[kind] = at

    def note_unseen_blocks(self) -> None:
        """A member has joined with blocks or adopted some, so there were requests of which no sample came."""
        self._unseen_at = self._clock()

    def level(self, kind: Kind) -> int:
        curve = self._curves.get(kind)
        return curve.level if curve else 0

    def run(self) -> None:
        while True:
            self._is_due.wait(_SETTLE_SECONDS)
            with self._work_lock:
                self._settle(self._pools())
            release_freed_memory()

    def sizing(self) -> Sizing:
        with self._work_lock:
            at, answer = self._answer
            if answer is None or self._clock() - at >= _ANSWER_SECONDS:
                answer = self._advise()
                self._answer = self._clock(), answer
            return answer

    def _advise(self) -> Sizing:
        pools, traffic = self._pools(), []
        self._settle(pools)
        for kind, curve in self._curves.items():
            capacity, _ = self._capacities[kind]
            traffic.append(Traffic(capacity, curve.tallies(capacity=capacity)))
        knows_history = self._clock() - self._unseen_at >= WINDOW_SECONDS
        circumstances = Circumstances(
            policy=pools.policy,
            redundancy=pools.redundancy,
            members=pools.all_members,
            knows_history=knows_history,
            was_held_back=self._held_back.may_cost_hits,
        )
        return advise(traffic, circumstances)

    def _follow_disks(self, members: Sequence[MemberStatus], now: float) -> None:
        self._held_back.follow(members, now=now)
        # A disk gains blocks that its sidecar has not written only by adopting them, which it may do at any time.
        adopted = sum(max(0, member.disk.blocks - member.stats.disk_written) for member in members)
        if adopted > self._adopted:
            self.note_unseen_blocks()
        self._adopted = adopted

    def _settle(self, pools: Pools) -> None:
        with self._queue_lock:
            self._is_due.clear()
            queued, resets = self._queued, self._resets
            self._queued, self._queued_size, self._resets = defaultdict(list), 0, {}
        now = self._clock()
        self._follow_disks(pools.all_members, now)
        # A kind outlasts its members for a while, which may only be joining again.
        self._capacities |= {kind: (capacity_of(alike), now) for kind, alike in pools.members.items()}
        self._capacities = {kind: last for kind, last in self._capacities.items() if now - last[1] < WINDOW_SECONDS}
        kinds = sorted(self._capacities, key=self._capacities.__getitem__, reverse=True)[:MAX_KINDS]
        self._curves = {kind: self._curves.get(kind) or Curve(now=self._settled_at) for kind in kinds}
        for kind, curve in self._curves.items():
            if kind in resets:
                curve.note_reset(resets[kind])
            curve.settle(queued[kind], capacity=self._capacities[kind][0], now=now)
        self._settled_at = now
