"""Count what happens around the pool. What happens to its blocks is counted in `cache.counts`."""

import threading
from collections import Counter
from enum import Enum, auto

from kvpool.protocol.bypass import Bypass


class Stat(Enum):
    LOOKUPS = auto()
    MISSES = auto()
    SAVES_DROPPED_BY_ENGINES = auto()
    FETCHED_BYTES = auto()
    FAILED_FETCHES = auto()
    SKIPPED_FETCHES = auto()
    ENGINE_PROTOCOL_ERRORS = auto()
    PEER_PROTOCOL_ERRORS = auto()
    METASERVER_PROTOCOL_ERRORS = auto()


class StatCounters:
    """Any thread may add."""

    def __init__(self) -> None:
        self._totals: Counter[Stat | Bypass] = Counter()
        self._adding = threading.Lock()

    def add(self, what: Stat | Bypass, count: int = 1) -> None:
        with self._adding:
            self._totals[what] += count

    def __getitem__(self, what: Stat | Bypass) -> int:
        return self._totals[what]
