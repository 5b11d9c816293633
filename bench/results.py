"""Samples, and the verdicts drawn from them. No I/O."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

OURS = "kvpool"


class WrongResult(Exception):
    """A contender gave wrong bytes or a wrong answer, so its times mean nothing."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise WrongResult(otherwise)


class Spread(NamedTuple):
    low: float  # the first quartile
    median: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        return cls(*map(float, np.percentile(samples, [25, 50, 75])))


@dataclass
class Check:
    """Bounds kvpool's figure or, with `against`, its ratio to that contender's, round by round."""

    against: str | None = None
    at_least: float | None = None
    at_most: float | None = None


@dataclass
class Row:
    """One line of the table: a measure, each contender's samples of it, and the targets that kvpool should meet."""

    title: str
    unit: str
    samples: dict[str, list[float]]  # by contender, one for each round
    checks: list[Check] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # why a contender has no samples
    retries: dict[str, int] = field(default_factory=dict)  # turns in which a contender dropped or missed blocks

    def value(self, check: Check) -> Spread:
        ours = self.samples[OURS]
        return Spread.of(np.divide(ours, self.samples[check.against]).tolist() if check.against else ours)

    def holds(self, check: Check) -> bool | None:
        """Return None for a figure that is only reported."""
        if check.at_least is None and check.at_most is None:
            return None
        median = self.value(check).median
        too_low = check.at_least is not None and median < check.at_least
        return not too_low and (check.at_most is None or median <= check.at_most)

    def against_best(self, peers: list[str], *, at_least: float | None = None, at_most: float | None = None) -> Self:
        """Add a check against the best of the peers that ran. With `at_least` more is better, and otherwise less."""
        ran = [peer for peer in peers if peer in self.samples]
        if ran:
            best_of = max if at_least else min
            best = best_of(ran, key=lambda peer: Spread.of(self.samples[peer]).median)
            self.checks.append(Check(best, at_least, at_most))
        return self


def in_turns(names: list[str], turn: int) -> Iterator[str]:
    """Nobody always goes first, or always follows the same neighbour."""
    order = names[turn // 2 % len(names) :] + names[: turn // 2 % len(names)]
    return reversed(order) if turn % 2 else iter(order)


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Run every trial once a round, after one round that does not count."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    for turn in range(rounds + 1):
        for name in in_turns(list(trials), turn):
            samples[name].append(trials[name]())
    return {name: taken[1:] for name, taken in samples.items()}
