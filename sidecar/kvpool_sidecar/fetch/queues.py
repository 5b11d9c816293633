"""A queue for each owner, so that one that stalls holds up only the pieces that were asked of it.

An owner's pieces begin in order, and few run at once. So the time that a running piece takes says how the owner is
doing, however many fetches want something from it.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

WINDOW_BYTES = 64 << 20  # under way from one owner, and for one fetch
WINDOW_PIECES = 8

Work = Callable[[], None]


@dataclass
class _Queue:
    waiting: deque[tuple[int, Work]] = field(default_factory=deque)
    running: list[int] = field(default_factory=list)  # each piece's bytes

    def has_room_for(self, size: int) -> bool:
        return not self.running or (len(self.running) < WINDOW_PIECES and sum(self.running) + size <= WINDOW_BYTES)


class OwnerQueues:
    """`start` has a piece's work done on another thread."""

    def __init__(self, start: Callable[[Work], None]) -> None:
        self._start = start
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _Queue] = {}  # only those with work

    def length(self, owner: Hashable) -> int:
        with self._lock:
            queue = self._queues.get(owner)
            return len(queue.waiting) + len(queue.running) if queue else 0

    def add(self, owner: Hashable, size: int, work: Work) -> None:
        with self._lock:
            self._queues.setdefault(owner, _Queue()).waiting.append((size, work))
            self._start_next(owner)

    def _run(self, owner: Hashable, size: int, work: Work) -> None:
        work()
        with self._lock:
            self._queues[owner].running.remove(size)
            self._start_next(owner)

    def _start_next(self, owner: Hashable) -> None:
        queue = self._queues[owner]
        while queue.waiting and queue.has_room_for(queue.waiting[0][0]):
            size, work = queue.waiting.popleft()
            queue.running.append(size)
            self._start(functools.partial(self._run, owner, size, work))
        if not queue.running:
            del self._queues[owner]
