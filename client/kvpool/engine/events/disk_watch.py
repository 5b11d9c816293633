"""Follow which of the catalog's blocks the pod's disk holds, by asking the sidecar. For the event thread.

The calls share the scheduler's connection. So they are small, one is open at a time, and this thread sleeps between
looks for its answer: whoever waits on the connection reads for all, and the scheduler would have to wait for that.

Invariant: once nothing is left to ask, the latest answer about each described block is right, or another is coming.
"""

import time
from collections import deque
from collections.abc import Iterator

import numpy as np

from kvpool.engine.events.catalog import Catalog
from kvpool.protocol.keys import NO_KEYS, Keys
from kvpool.protocol.messages import DISK_KEYS
from kvpool.session.session import OnDisk, Pending, Session

_SECONDS_A_ROUND = 0.1  # after which the memory's events go out, and the rest waits for the next round
_PAUSE_SECONDS = 0.002


class DiskWatch:
    def __init__(self, session: Session, catalog: Catalog) -> None:
        self._session, self._catalog = session, catalog
        self._new: deque[Keys] = deque()
        self._unasked = range(0)  # of the catalog's rows
        self._call: Pending[OnDisk | None] | None = None

    def ask_about(self, keys: Keys) -> None:
        self._new.extend(keys[start : start + DISK_KEYS] for start in range(0, len(keys), DISK_KEYS))

    def ask_about_all(self) -> None:
        self._new, self._unasked = deque(), range(self._catalog.end)

    def update(self) -> Iterator[OnDisk]:
        """Yield answers, in order, until there are no more or the round's time is up."""
        deadline = time.monotonic() + _SECONDS_A_ROUND
        while time.monotonic() < deadline:
            if is_recent := self._call is None:
                self._call = self._session.follow_disk(self._next_keys())
            assert self._call is not None
            while not self._call.done():
                if time.monotonic() >= deadline:
                    return
                time.sleep(_PAUSE_SECONDS)
            answer, self._call = self._call.result(), None
            if answer is None or answer.has_gap:
                self.ask_about_all()
            if answer is None:
                return
            yield answer
            if is_recent and not (answer.has_more or self._new or self._unasked):
                return

    def _next_keys(self) -> Keys:
        parts, room = [NO_KEYS], DISK_KEYS
        while self._new and len(self._new[0]) <= room:
            parts.append(self._new.popleft())
            room -= len(parts[-1])
        rows, self._unasked = self._unasked[:room], self._unasked[room:]
        return np.concatenate([*parts, self._catalog.keys[rows.start : rows.stop]])
