"""Measure how fast something works through jobs that may overlap: an engine its prefills, or a peer its transfers.

A job's sample is all that ended while it ran, over the time since the last end before it began. As in TCP's BBR, that
can be too low, as for a small job or after a hiccup, but never too high. So the best of the last few samples counts.
No I/O, and the caller passes the time.
"""

import math
from collections import deque
from typing import NamedTuple

_SAMPLES = 3
_FAR_FASTER = 10  # more than sharing a link or a device explains, so the limit is unknown again


class Mark(NamedTuple):
    at: float
    done: float


class Speed:
    """A sample is full if it has `full_amount` or `full_seconds`. Fixed costs dominate the others."""

    def __init__(self, *, full_amount: float, full_seconds: float = math.inf) -> None:
        self.per_second = 0.0  # at least, or 0 if nothing is known
        self._full_amount, self._full_seconds = full_amount, full_seconds
        self._full: deque[float] = deque(maxlen=_SAMPLES)
        self._last_end, self._running = Mark(0.0, 0.0), 0

    @property
    def is_measured(self) -> bool:
        """Whether `per_second` is the limit, and not just a lower bound."""
        return len(self._full) == _SAMPLES

    def begin(self, now: float) -> Mark:
        if not self._running:
            self._last_end = Mark(now, self._last_end.done)
        self._running += 1
        return self._last_end

    def end(self, mark: Mark, amount: float, now: float) -> None:
        self._running -= 1
        self._last_end = Mark(now, self._last_end.done + amount)
        if amount and now > mark.at:
            self._note(self._last_end.done - mark.done, now - mark.at)

    def _note(self, amount: float, seconds: float) -> None:
        rate = amount / seconds
        if amount >= self._full_amount or seconds >= self._full_seconds:
            self._full.append(rate)
            self.per_second = max(self._full)
        elif rate > self.per_second:
            if rate > _FAR_FASTER * self.per_second:
                self._full.clear()
            elif self._full:
                self._full[-1] = rate
            self.per_second = rate
