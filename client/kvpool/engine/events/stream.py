"""Merge the pool's events with the engine's own, on the engine's one publisher.

When the engine clears its own cache, the routers also forget the pool's blocks. Events that were worked out before
that must not follow it, or a block would be removed without a store, or stored without its parent.

Routers keep what an earlier engine at this address told them, and some never notice a restart. So a stream begins with
a clear. A router that has yet to reconnect misses it, so it is repeated before the first blocks.

Invariant: the pool's events are sent only while the announcer knows of every clear.
"""

import threading
from collections.abc import Callable
from typing import Protocol

from kvpool.engine.events.blocks import Event


class Publisher(Protocol):
    def publish_clear(self) -> None: ...

    def prepare(self, events: list[Event]) -> Callable[[], None]:
        """Return a quick call that publishes these as one batch."""


class Stream:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._lock = threading.Lock()
        self._has_blocks = False
        self._was_cleared = False  # since the last `take_cleared`
        self._is_closed = False

    def greet(self) -> None:
        with self._lock:
            if not self._has_blocks and not self._is_closed:
                self._publisher.publish_clear()

    def send_engines(self, publish: Callable[[], None], *, clears: bool) -> None:
        with self._lock:
            self._was_cleared |= clears
            self._send(publish)

    def send_pools(self, events: list[Event]) -> bool:
        """Return False if they were not sent."""
        publish = self._publisher.prepare(events)
        with self._lock:
            if self._was_cleared or self._is_closed:
                return False
            self._send(publish)
        return True

    def take_cleared(self) -> bool:
        with self._lock:
            was_cleared, self._was_cleared = self._was_cleared, False
        return was_cleared

    def close(self) -> None:
        """Send nothing more of the pool's."""
        with self._lock:
            self._is_closed = True

    def give_up(self) -> None:
        """Close, and have the routers forget the pool's blocks, which only a clear of all blocks can do for sure."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._publisher.publish_clear()

    def _send(self, publish: Callable[[], None]) -> None:
        if not self._has_blocks:
            self._has_blocks = True
            self._publisher.publish_clear()
        publish()
