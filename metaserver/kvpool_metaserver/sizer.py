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
from kvpool_metaserver.directory.members import Kind
from kvpool_metaserver.sizing.advice import advise
from kvpool_metaserver.sizing.curve import LATE_SECONDS, WINDOW_SECONDS, Curve, Memory

MAX_QUEUED = 1 << 18  # hashes and calls
MAX_KINDS = 16

_SETTLE_SECONDS = 10.0  # the work for each batch grows with the stack, so batches are large
_ANSWER_SECONDS = 1.0  # for which an answer is given again


class Pools(NamedTuple):
    policy: str
    memories: Mapping[Kind, Memory]


class Sizer:
    def __init__(self, pools: Callable[[], Pools], clock: Callable[[], float]) -> None:
        self._pools, self._clock = pools, clock
        self._queue_lock, self._work_lock = threading.Lock(), threading.Lock()
        self._queued: defaultdict[Kind, list[Uses]] = defaultdict(list)
        self._queued_size = 0
        self._resets: dict[Kind, float] = {}
        self._is_due = threading.Event()
        self._curves: dict[Kind, Curve] = {}
        self._memories: dict[Kind, tuple[Memory, float]] = {}  # with when it last had any
        self._settled_at = clock()
        self._answer: tuple[float, Sizing | None] = -math.inf, None

    def add(self, kind: Kind, uses: Uses) -> None:
        size = len(uses.hashes) + len(uses.calls)
        with self._queue_lock:
            if self._queued_size + size <= MAX_QUEUED:
                self._queued[kind].append(uses)
                self._queued_size += size
            if self._queued_size >= MAX_QUEUED // 4:
                self._is_due.set()

    def note_reset(self, kind: Kind, at: float) -> None:
        """Every report repeats a member's last reset, so all but a recent one are known."""
        if self._clock() - at < LATE_SECONDS:
            with self._queue_lock:
                self._resets[kind] = at

    def level(self, kind: Kind) -> int:
        curve = self._curves.get(kind)
        return curve.level if curve else 0

    def run(self) -> None:
        while True:
            self._is_due.wait(_SETTLE_SECONDS)
            with self._work_lock:
                self._settle(self._pools())

    def sizing(self) -> Sizing:
        with self._work_lock:
            at, answer = self._answer
            if answer is None or self._clock() - at >= _ANSWER_SECONDS:
                pools = self._pools()
                self._settle(pools)
                tallies = [curve.tally(self._memories[kind][0]) for kind, curve in self._curves.items()]
                answer = advise(tallies, policy=pools.policy)
                self._answer = self._clock(), answer
            return answer

    def _settle(self, pools: Pools) -> None:
        with self._queue_lock:
            self._is_due.clear()
            queued, resets = self._queued, self._resets
            self._queued, self._queued_size, self._resets = defaultdict(list), 0, {}
        now = self._clock()
        # A kind outlasts its members for a while, which may only be joining again.
        self._memories |= {kind: (memory, now) for kind, memory in pools.memories.items()}
        self._memories = {kind: known for kind, known in self._memories.items() if now - known[1] < WINDOW_SECONDS}
        kinds = sorted(self._memories, key=self._memories.__getitem__, reverse=True)[:MAX_KINDS]
        self._curves = {kind: self._curves.get(kind) or Curve(now=self._settled_at) for kind in kinds}
        for kind, curve in self._curves.items():
            if kind in resets:
                curve.note_reset(resets[kind])
            curve.settle(queued[kind], self._memories[kind][0], now=now)
        self._settled_at = now
