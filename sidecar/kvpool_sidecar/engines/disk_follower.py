"""Answer one engine's `FollowDisk`, from the disk's index alone.

It has a thread of its own, since the calls of the engine's scheduler come on the same connection, and must not wait for
the lock of that index.
"""

import queue
from collections.abc import Callable

import numpy as np

from kvpool.protocol import messages
from kvpool.protocol.keys import Keys
from kvpool_common.process import start_vital_thread
from kvpool_sidecar.cache.disk_journal import DiskJournal
from kvpool_sidecar.disk.store import DiskStore


class DiskFollower:
    def __init__(self, store: DiskStore, send: Callable[[int, messages.Reply], None]) -> None:
        self._store, self._send = store, send
        self._journal, self._was_current = DiskJournal(), True
        self._calls: queue.SimpleQueue[tuple[int, Keys] | None] = queue.SimpleQueue()
        start_vital_thread("disk-follower", self._run)

    def ask(self, call: int, keys: Keys) -> None:
        if len(keys) > messages.DISK_KEYS or not self._calls.empty():
            raise ValueError(f"Follow the disk with one call at a time, of at most {messages.DISK_KEYS} keys.")
        self._calls.put((call, keys))

    def close(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        with self._store.following(self._journal):
            for call, keys in iter(self._calls.get, None):
                self._send(call, self._answer(keys))

    def _answer(self, asked: Keys) -> messages.DiskNews:
        changed, has_gap = self._store.take_from(self._journal, messages.DISK_KEYS)
        keys = np.concatenate([asked, changed])
        present = self._store.has(keys)
        # A reset hides all blocks at once, but the journal hears of them only as a disk that may be stuck drops them.
        was_current, self._was_current = self._was_current, self._store.is_current
        has_gap |= was_current != self._was_current
        return messages.DiskNews(keys.tobytes(), present.tobytes(), has_gap, has_more=self._journal.backlog > 0)
