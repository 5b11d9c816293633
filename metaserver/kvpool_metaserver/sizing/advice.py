"""Turn the curves' tallies into the answer of `/v1/sizing`, with one sentence on what to do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvpool_common.api.sizing import Sizing, SizingPoint
from kvpool_common.policy.keeper import Keeper
from kvpool_metaserver.sizing.tally import Tally, hits

FACTORS = (0.5, 1, 2, 4, 8)
WORTH_SAYING = 0.02  # of hit rate. A smaller difference may be the sample's error.

_MORE = {2: "Twice", 4: "Four times", 8: "Eight times"}


class Traffic(NamedTuple):
    """Among members that share blocks."""

    capacity: int
    tallies: Sequence[Tally]


class _Rates(NamedTuple):
    single: dict[float, float]  # by factor, with one copy of each block
    as_is: dict[float, float]  # with as many copies as the policy keeps
    ceiling: float
    measured: float
    unplaced: float  # hits of which it is not known how much memory they need

    @property
    def keeper_gains(self) -> bool:
        """It frees only what second copies take. A slow or sick peer also costs hits, and no policy helps with that."""
        return self.single[1] - max(self.measured, self.as_is[1]) >= WORTH_SAYING


def advise(traffic: Sequence[Traffic], *, policy: str, redundancy: float, knows_history: bool) -> Sizing:
    """Without the history of the blocks that the pods hold or have evicted, repeats can look like first uses."""
    tallies = [tally for each in traffic for tally in each.tallies]
    asked = sum(tally.asked for tally in tallies)
    if not asked:
        return Sizing(
            points=[SizingPoint(memory_factor=factor, hit_rate=None) for factor in FACTORS],
            summary="No request has asked the pool for a block in the last five minutes.",
        )

    def rates_at(*factors: float, copies: float = 1) -> dict[float, float]:
        total = sum(hits(each.tallies, np.array(factors) * each.capacity / copies) for each in traffic)
        return dict(zip(factors, np.round(total / asked, 4).tolist(), strict=True))

    rates = _Rates(
        single=rates_at(*FACTORS),
        as_is=rates_at(*FACTORS, copies=1 if policy == Keeper.name else max(1, redundancy)),
        ceiling=rates_at(np.inf)[np.inf],
        measured=round(sum(tally.found for tally in tallies) / asked, 4),
        unplaced=sum(tally.unplaced for tally in tallies) / asked,
    )
    measuring = f"The hit rate is {rates.measured:.0%}, and it is too early to say what more memory would do."
    return Sizing(
        points=[SizingPoint(memory_factor=factor, hit_rate=rate) for factor, rate in rates.single.items()],
        ceiling=rates.ceiling,
        measured_hit_rate=rates.measured,
        keeper_hit_rate=rates.single[1] if rates.keeper_gains else None,
        blocks=asked,
        summary=_what_would_help(rates) or (_nothing_would_help(rates) if knows_history else measuring),
    )


def _what_would_help(rates: _Rates) -> str | None:
    single, now, measured = rates.single, rates.as_is[1], rates.measured
    factor = _best_buy(single)
    if rates.keeper_gains:
        more = f", and to {single[factor]:.0%} with {_MORE[factor].lower()} the memory" if factor else ""
        return f"The policy keeper would raise the hit rate from {measured:.0%} to about {single[1]:.0%}{more}."
    if now - measured >= (single[factor] - single[1] if factor else WORTH_SAYING):
        return (
            f"The hit rate is {measured:.0%} where this memory allows {now:.0%}: "
            "the pool has just grown, or pods are slow, lost or unevenly used."
        )
    if factor:
        policy = " and the policy keeper" if single[factor] - rates.as_is[factor] >= WORTH_SAYING else ""
        gain = f"from {single[1]:.0%} to {single[factor]:.0%}"
        return f"{_MORE[factor]} the memory{policy} would raise the hit rate {gain}."
    if rates.ceiling - single[1] >= WORTH_SAYING:
        gain = f"from {single[1]:.0%} towards {rates.ceiling:.0%}"
        return f"It would take over eight times the memory to raise the hit rate {gain}."
    return None


def _nothing_would_help(rates: _Rates) -> str:
    sentence = f"Neither more memory nor another policy would raise the hit rate of {rates.measured:.0%}"
    if rates.measured < WORTH_SAYING:
        return f"{sentence}, since the prompts do not repeat."
    if rates.measured - (rates.as_is[0.5] - rates.unplaced) < WORTH_SAYING:
        return f"{sentence}, and half the memory would do."
    return f"{sentence}."


def _best_buy(by_factor: dict[float, float]) -> int | None:
    """Return the factor that gains the most for the memory that it adds."""
    gains = {factor: by_factor[factor] - by_factor[1] for factor in _MORE}
    worthwhile = [factor for factor, gain in gains.items() if gain >= WORTH_SAYING]
    return max(worthwhile, key=lambda factor: gains[factor] / (factor - 1), default=None)
