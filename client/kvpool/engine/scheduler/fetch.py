"""One request's fetch from peers or the disk, and whether the request should wait for it or compute."""

from collections.abc import Callable

from kvpool.engine.scheduler.pool_handle import Clock
from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys
from kvpool.session.mapping import Grant
from kvpool.session.session import Pending, Session


class Fetch:
    """It would bring the hit to the token `end`, in `seconds` as the sidecar expects, which is 0 if that cannot say."""

    def __init__(self, session: Session, keys: Keys, *, end: int, seconds: float, clock: Clock) -> None:
        self.end, self.seconds = end, seconds
        self.arrived = 0  # blocks
        self.is_started = False
        self._session, self._keys, self._clock = session, keys, clock
        self._pending: Pending[Grant | None] | None = None
        self._held: Grant | None = None  # fetched blocks are the first to be reclaimed, so they are held until loaded
        self._started_at = self._advanced_at = 0.0

    @property
    def is_whole(self) -> bool:
        return self.blocks_held == len(self._keys)

    @property
    def blocks_held(self) -> int:
        return self._held.count if self._held else 0

    @property
    def blocks_left(self) -> int:
        return max(0, len(self._keys) - self.arrived)

    def start(self) -> None:
        self.is_started, self._pending = True, self._session.fetch(self._keys)
        self._started_at = self._advanced_at = self._clock()

    def is_running(self) -> bool:
        """Also takes in the sidecar's news."""
        if (pending := self._pending) is None:
            return False
        if pending.done():
            self._held, self._pending = pending.result(), None
        elif self._clock() - self._started_at >= deadlines.WHOLE_FETCH:
            self.close()
        elif news := pending.progress:
            self.seconds = news.seconds_left
            if news.arrived > self.arrived:
                self.arrived, self._advanced_at = news.arrived, self._clock()
        return self._pending is not None

    def is_slower_than(self, computing: Callable[[], float]) -> bool:
        """Whether the rest of it would take longer than computing what it has not brought."""
        return self.seconds > deadlines.QUICK_FETCH and self.seconds > computing()

    def has_stalled_beyond(self, computing: Callable[[], float]) -> bool:
        """Nothing says how long a stall will last. Waiting as long as computing takes costs at most twice the best."""
        stalled = self._clock() - self._advanced_at if self.is_started else 0.0
        return stalled > deadlines.STALLED_FETCH and stalled > computing()

    def probe(self) -> None:
        """In place of a fetch that is never started."""
        if not self.is_started:
            self._session.probe(self._keys)

    def close(self) -> None:
        if self._pending:
            self._pending.cancel()
        if self._held:
            self._session.release(self._held, hit=False)
        self._pending = self._held = None
