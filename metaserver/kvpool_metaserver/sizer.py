"""Keep a sizing curve for each kind of member, apart from the thread that answers the sidecars.

That thread only queues their samples. If it queues more than can be worked off, the rest is left out.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvpool_common.api.sizing import Sizing
from kvpool_common.api.uses import Uses
from kvpool_common.process import release_freed_memory
from kvpool_metaserver.directory.members import Kind
from kvpool_metaserver.sizing.advice import Traffic, advise
from kvpool_metaserver.sizing.curve import LATE_SECONDS, WINDOW_SECONDS, Curve

MAX_QUEUED = 1 << 18  # hashes and calls
MAX_KINDS = 16

_SETTLE_SECONDS = 10.0  # the work for each batch grows with the stack, so batches are large
_ANSWER_SECONDS = 1.0  # for which an answer is given again


class Pools(NamedTuple):
    policy: str
    redundancy: float
    capacities: Mapping[Kind, int]  # in blocks


class Sizer:
    def __init__(self, pools: Callable[[], Pools], clock: Callable[[], float]) -> None:
        self._pools, self._clock = pools, clock
        self._queue_lock, self._work_lock = threading.Lock(), threading.Lock()
        self._queued: defaultdict[Kind, list[Uses]] = defaultdict(list)
        self._queued_size = 0
        self._resets: dict[Kind, float] = {}
        self._is_due = threading.Event()
        self._curves: dict[Kind, Curve] = {}
        self._capacities: dict[Kind, tuple[int, float]] = {}  # with when it last had any
        self._unseen_at = -math.inf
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
        """A member has joined with blocks, so it has served requests of which no sample came."""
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
        return advise(traffic, policy=pools.policy, redundancy=pools.redundancy, knows_history=knows_history)

    def _settle(self, pools: Pools) -> None:
        with self._queue_lock:
            self._is_due.clear()
            queued, resets = self._queued, self._resets
            self._queued, self._queued_size, self._resets = defaultdict(list), 0, {}
        now = self._clock()
        # A kind outlasts its members for a while, which may only be joining again.
        self._capacities |= {kind: (blocks, now) for kind, blocks in pools.capacities.items()}
        self._capacities = {kind: last for kind, last in self._capacities.items() if now - last[1] < WINDOW_SECONDS}
        kinds = sorted(self._capacities, key=self._capacities.__getitem__, reverse=True)[:MAX_KINDS]
        self._curves = {kind: self._curves.get(kind) or Curve(now=self._settled_at) for kind in kinds}
        for kind, curve in self._curves.items():
            if kind in resets:
                curve.note_reset(resets[kind])
            curve.settle(queued[kind], capacity=self._capacities[kind][0], now=now)
        self._settled_at = now
