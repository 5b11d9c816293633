"""Count what happens around the pool. What happens to its blocks is counted in `cache.counts`."""

import bisect
import threading
from collections import Counter
from enum import Enum, auto

from kvpool.protocol.bypass import Bypass
from kvpool_common.api.durations import BUCKETS, LIMITS, Durations


class Stat(Enum):
    LOOKUPS = auto()
    MISSES = auto()
    SAVES_DROPPED_BY_ENGINES = auto()
    FETCHED_BYTES = auto()
    FAILED_FETCHES = auto()
    SKIPPED_FETCHES = auto()
    LOADED_TOKENS = auto()
    ENGINE_PROTOCOL_ERRORS = auto()
    PEER_PROTOCOL_ERRORS = auto()
    METASERVER_PROTOCOL_ERRORS = auto()


class Timer:
    """Any thread may add."""

    def __init__(self) -> None:
        self._counts, self._seconds = [0] * len(BUCKETS), 0.0
        self._adding = threading.Lock()

    def add(self, seconds: float) -> None:
        with self._adding:
            self._counts[bisect.bisect_left(LIMITS, seconds)] += 1
            self._seconds += seconds

    def read(self) -> Durations:
        with self._adding:
            counts = {bucket: count for bucket, count in zip(BUCKETS, self._counts, strict=True) if count}
            return Durations(seconds=self._seconds, counts=counts)


class StatCounters:
    """Any thread may add."""

    def __init__(self) -> None:
        self.loads, self.fetches = Timer(), Timer()
        self._totals: Counter[Stat | Bypass] = Counter()
        self._adding = threading.Lock()

    def add(self, what: Stat | Bypass, count: int = 1) -> None:
        with self._adding:
            self._totals[what] += count

    def __getitem__(self, what: Stat | Bypass) -> int:
        return self._totals[what]
