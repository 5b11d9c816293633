"""The requests that have bypassed the pool, until a sidecar can be told."""

import threading
from collections import Counter

from kvpool.protocol.bypass import Bypass


class BypassCounts:
    """The scheduler's thread adds, even before there is a session. The session's background thread takes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def add(self, cause: Bypass) -> None:
        with self._lock:
            self._counts[cause.value] += 1

    def take(self) -> dict[str, int]:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return dict(counts)
