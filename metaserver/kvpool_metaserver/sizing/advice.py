"""Turn the curves' tallies into the answer of `/v1/sizing`, with one sentence on what to do."""

from collections.abc import Sequence

from kvpool_common.api.sizing import Sizing, SizingPoint
from kvpool_common.policy.keeper import Keeper
from kvpool_metaserver.sizing.curve import FACTORS, UNLIMITED, WITHOUT_COPIES, Tally

WORTH_SAYING = 0.02  # of hit rate. A smaller difference may be the sample's error.

_MORE = {2: "Twice", 4: "Four times", 8: "Eight times"}


def advise(tallies: Sequence[Tally], *, policy: str) -> Sizing:
    asked = sum(tally.asked for tally in tallies)
    if not asked:
        return Sizing(
            points=[SizingPoint(memory_factor=factor, hit_rate=None) for factor in FACTORS],
            ceiling=None,
            measured_hit_rate=None,
            keeper_hit_rate=None,
            blocks=0,
            summary="No request has asked the pool for a block in the last five minutes.",
        )
    rates = [round(float(sum(hits)) / asked, 4) for hits in zip(*(tally.hits() for tally in tallies), strict=True)]
    by_factor, measured = dict(zip(FACTORS, rates, strict=False)), sum(tally.found for tally in tallies) / asked
    # `keeper` frees only what second copies take. A slow or sick peer also costs hits, and no policy helps with that.
    gain = by_factor[1] - max(measured, rates[WITHOUT_COPIES])
    keeper_gains = policy != Keeper.name and gain >= WORTH_SAYING
    return Sizing(
        points=[SizingPoint(memory_factor=factor, hit_rate=rate) for factor, rate in by_factor.items()],
        ceiling=rates[UNLIMITED],
        measured_hit_rate=round(measured, 4),
        keeper_hit_rate=by_factor[1] if keeper_gains else None,
        blocks=asked,
        summary=_on_keeper(by_factor, measured) if keeper_gains else _on_memory(by_factor, rates[UNLIMITED], measured),
    )


def _on_keeper(by_factor: dict[float, float], measured: float) -> str:
    sentence = f"The policy keeper would raise the hit rate from {measured:.0%} to about {by_factor[1]:.0%}"
    if factor := _best_buy(by_factor):
        return f"{sentence}, and to {by_factor[factor]:.0%} with {_MORE[factor].lower()} the memory."
    return f"{sentence}."


def _on_memory(by_factor: dict[float, float], ceiling: float, measured: float) -> str:
    now = by_factor[1]
    if factor := _best_buy(by_factor):
        return f"{_MORE[factor]} the memory would raise the hit rate from {now:.0%} to {by_factor[factor]:.0%}."
    if ceiling - now >= WORTH_SAYING:
        return f"It would take over eight times the memory to raise the hit rate from {now:.0%} towards {ceiling:.0%}."
    if now - measured >= WORTH_SAYING:
        return f"The hit rate is {measured:.0%} where this memory allows {now:.0%}, so look for slow or lost pods."
    sentence = f"Neither more memory nor another policy would raise the hit rate of {measured:.0%}"
    if measured < WORTH_SAYING:
        return f"{sentence}, since the prompts do not repeat."
    return f"{sentence}, and half the memory would do." if now - by_factor[0.5] < WORTH_SAYING else f"{sentence}."


def _best_buy(by_factor: dict[float, float]) -> int | None:
    """Return the factor that gains the most for the memory that it adds."""
    gains = {factor: by_factor[factor] - by_factor[1] for factor in _MORE}
    worthwhile = [factor for factor, gain in gains.items() if gain >= WORTH_SAYING]
    return max(worthwhile, key=lambda factor: gains[factor] / (factor - 1), default=None)
