"""Learn how fast this engine prefills, from the times of its steps. The caller passes the time."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from kvpool.protocol.speed import Mark, Speed

# At this position a token costs twice as much as the first. By their FLOPs, common models lie between 8,000 and 50,000.
_DOUBLING_TOKENS = 16_384
_FULL_TOKENS = 512  # a step with fewer leaves a GPU partly idle
_MOST_STEPS = 64  # in flight


class _Step(NamedTuple):
    step: object
    mark: Mark
    work: float


class PrefillSpeed:
    def __init__(self) -> None:
        self._speed = Speed(full_amount=_FULL_TOKENS)
        self._steps: deque[_Step] = deque(maxlen=_MOST_STEPS)

    def begin_step(self, step: object, prefills: Iterable[range], now: float) -> None:
        """`prefills` has the tokens that the step computes of each request that is not just decoding."""
        self._steps.append(_Step(step, self._speed.begin(now), sum(map(_work, prefills))))

    def end_step(self, step: object, now: float) -> None:
        """Steps end in their order."""
        while any(each.step is step for each in self._steps):
            _, mark, work = self._steps.popleft()
            self._speed.end(mark, work, now)

    def seconds_for(self, tokens: range) -> float:
        """Too long rather than too short, since a fetch at least spares the engine the work."""
        return _work(tokens) / self._speed.per_second if self._speed.per_second else math.inf


def _work(tokens: range) -> float:
    return len(tokens) * (1 + (tokens.start + tokens.stop) / 2 / _DOUBLING_TOKENS)
