"""Have the announcer look at the pool a few times a second, whether or not the engine steps, and send its events."""

import threading
import time
from collections.abc import Iterable, Iterator

from kvpool.engine.events.announcer import EVENT_TOKENS, Announcer, Room
from kvpool.engine.events.blocks import Event, Removed, Run
from kvpool.engine.events.intake import Intake
from kvpool.engine.events.stream import Stream
from kvpool.engine.scheduler.manager import PoolManager
from kvpool.engine.scheduler.pool_handle import PoolHandle
from kvpool.engine.scheduler.view import CacheGroup
from kvpool.engine.stand_down import logger
from kvpool.session.watch import PoolContents

ROUND_SECONDS = 0.25  # a router can replay only so many batches, so each should cover a while

# Descriptions are kept for the pool's blocks, for a quarter as many again, and for this many tokens.
_SPARE_TOKENS = 1 << 20
# And for those on its disk, within both of these limits, since the memory is the engine's.
_DISK_BLOCKS, _DISK_TOKENS = 1 << 20, 1 << 24
_BATCH_EVENTS = 1024  # vllm-router refuses a batch of more than 4,096 events, or 16 MiB


class EventThread:
    def __init__(self, manager: PoolManager, group: CacheGroup, stream: Stream) -> None:
        self._manager, self._group, self._stream = manager, group, stream
        self._least_spare = _SPARE_TOKENS // group.block_tokens
        self._intake = Intake(most_kept=self._least_spare)
        self._announcer: Announcer | None = None
        self._was_away = False
        self._ended = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvpool-events", daemon=True).start()

    def describe(self, run: Run) -> None:
        """For the scheduler's thread."""
        if not self._ended.is_set():
            self._intake.put(run)

    def stop(self) -> None:
        self._stream.close()
        self._ended.set()

    def give_up(self) -> None:
        """Call this while handling an error, which must not reach the engine."""
        if not self._ended.is_set():
            logger.exception("kvpool: routers get no more events about the pool. Restart the engine, and report this.")
            self._ended.set()
            self._stream.give_up()

    def run_round(self) -> None:
        pool = self._manager.pool
        contents = pool.session.contents() if pool and not self._manager.retired else None
        has_just_left, self._was_away = contents is None and not self._was_away, contents is None
        if has_just_left:
            return  # after a missed deadline the sidecar is back at once, which is not worth announcing all again
        if contents is None and self._announcer is None:
            self._intake.trim()
            return
        runs = self._intake.take()
        if pool and contents and runs:
            self._fit_announcer(pool, slots=contents.slots, hash_bytes=len(runs[0].hashes[0]))
        ready: list[Run] = []
        early: list[Run] = []
        for run in runs:
            (early if self._announcer is None or run.awaits_adapter else ready).append(run)
        self._intake.put_back(early)
        self._announce(contents, ready)

    def _run(self) -> None:
        try:
            self._ended.wait(ROUND_SECONDS)
            self._stream.greet()
            while not self._ended.wait(ROUND_SECONDS):
                self.run_round()
        except Exception:
            self.give_up()

    def _fit_announcer(self, pool: PoolHandle, *, slots: int, hash_bytes: int) -> None:
        """A new one has no descriptions. So it stays if the disk seems smaller, as during a break in the connection."""
        on_disk = pool.session.pool_info.disk_size // pool.block_bytes
        disk = min(on_disk, _DISK_BLOCKS, _DISK_TOKENS // self._group.block_tokens)
        if self._announcer is None or self._announcer.room.slots != slots or self._announcer.room.disk < disk:
            self._announce(None, [])
            room = Room(slots, disk, spare=slots // 4 + self._least_spare)
            self._announcer = Announcer(self._group, pool, room, hash_bytes=hash_bytes)

    def _announce(self, contents: PoolContents | None, runs: list[Run]) -> None:
        if (announcer := self._announcer) is None:
            return
        if self._stream.take_cleared():
            announcer.note_cleared()
        is_its_pool = contents is not None and contents.slots == announcer.room.slots
        began = time.thread_time()
        for number, batch in enumerate(_batches(announcer.compare(contents if is_its_pool else None, runs))):
            if number:  # after a clear there are hundreds, and the scheduler needs the interpreter's lock too
                self._ended.wait(time.thread_time() - began)
            began = time.thread_time()
            if not self._stream.send_pools(batch):
                return


def _batches(events: Iterable[Event]) -> Iterator[list[Event]]:
    batch: list[Event] = []
    size = 0
    for event in events:
        batch.append(event)
        size += len(event.hashes if isinstance(event, Removed) else event.run.tokens)
        if size >= EVENT_TOKENS or len(batch) == _BATCH_EVENTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
