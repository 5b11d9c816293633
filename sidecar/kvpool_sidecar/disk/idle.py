"""Those who wait until all that is due has been written. The disk may never get so far."""

import threading
from collections import deque
from collections.abc import Callable

_MOST_WAITING = 1024

Then = Callable[[], None]


class IdleWaiters:
    def __init__(self, wake_worker: threading.Event) -> None:
        self._wake_worker = wake_worker
        self._waiting: deque[Then] = deque()

    def add(self, then: Then) -> bool:
        """Return False, and never call it, if too many wait."""
        if len(self._waiting) >= _MOST_WAITING:
            return False
        self._waiting.append(then)
        self._wake_worker.set()
        return True

    def wait(self, seconds: float) -> bool:
        is_idle = threading.Event()
        return self.add(is_idle.set) and is_idle.wait(seconds)

    def take(self) -> list[Then]:
        """For the worker, before it looks for what is due."""
        return [self._waiting.popleft() for _ in range(len(self._waiting))]
