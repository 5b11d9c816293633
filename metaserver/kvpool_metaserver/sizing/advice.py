"""Turn the curves' tallies into the answer of `/v1/sizing`, with one sentence on what to do."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_common.api.sizing import DiskPoint, Sizing, SizingPoint
from kvpool_common.api.status import MemberStatus
from kvpool_common.policy.keeper import Keeper
from kvpool_metaserver.sizing.capacity import Capacity, distinct_blocks
from kvpool_metaserver.sizing.tally import Tally, hits

FACTORS = (0.5, 1, 2, 4, 8)
DISK_FACTORS = (0, 0.5, 1, 2, 4)
NEW_DISK_FACTORS = (4, 16, 64)  # of the memory
WORTH_SAYING = 0.02  # of hit rate. A smaller difference may be the sample's error.

_MORE: dict[float, str] = {2: "Twice", 4: "Four times", 8: "Eight times"}

_Curve = dict[float, float]  # hit rates by factor
_Sizes = tuple[float, float]  # of memory and of disk, in blocks


class Traffic(NamedTuple):
    """Among members that share blocks."""

    capacity: Capacity
    tallies: Sequence[Tally]


class Circumstances(NamedTuple):
    policy: str
    redundancy: float
    members: Sequence[MemberStatus]
    knows_history: bool  # of the blocks that the pods hold or have evicted. Without it, repeats look like first uses.
    was_held_back: bool  # by a write rate, so lately that the disks would still have the blocks


class _Curves(NamedTuple):
    """Each with the other left as it is."""

    memory: _Curve
    disk: _Curve


class _Rates(NamedTuple):
    single: _Curves  # with one copy of each block
    as_is: _Curves  # with as many copies as the policy keeps in memory
    ceiling: float
    measured: float
    unplaced: float  # hits of which it is not known how much memory they need
    has_disk: bool

    @property
    def keeper_gains(self) -> bool:
        """It frees only what second copies take. A slow or sick peer also costs hits, and no policy helps with that."""
        return self.single.memory[1] - max(self.measured, self.as_is.memory[1]) >= WORTH_SAYING

    @property
    def disks_fall_short(self) -> bool:
        """A miss that memory alone should have spared is not the disks' doing."""
        return self.as_is.disk[1] - max(self.measured, self.as_is.disk[0]) >= WORTH_SAYING


def advise(traffic: Sequence[Traffic], pool: Circumstances) -> Sizing:
    asked = sum(tally.asked for each in traffic for tally in each.tallies)
    disks = [member.disk for member in pool.members if member.disk.size]
    write_rate = sum(disk.recent_write_rate for disk in disks)
    sizing = Sizing(
        points=[SizingPoint(memory_factor=factor, hit_rate=None) for factor in FACTORS],
        blocks=asked,
        disk_write_rate=write_rate,
        drive_writes_per_day=write_rate * DAY_SECONDS / max(1, sum(disk.size for disk in disks)),
        busiest_drive_writes_per_day=max((disk.drive_writes_per_day for disk in disks), default=0),
        summary="No request has asked the pool for a block in the last five minutes.",
    )
    if not asked:
        return sizing

    rates = _rates(traffic, pool)
    sizing.points = _points(rates.single.memory)
    if rates.has_disk:
        sizing.disk_points = [DiskPoint(disk_factor=f, hit_rate=rate) for f, rate in rates.single.disk.items()]
    else:
        added = _curve(traffic, NEW_DISK_FACTORS, lambda has, factor: (has.memory, factor * has.memory))
        sizing.new_disk_points = _points(added)
    sizing.ceiling, sizing.measured_hit_rate = rates.ceiling, rates.measured
    sizing.write_rate_costs_hits = pool.was_held_back and rates.disks_fall_short
    if trouble := _what_ails_the_disks(rates, pool):
        sizing.summary = trouble
    else:
        sizing.keeper_hit_rate = rates.single.memory[1] if rates.keeper_gains else None
        sizing.summary = _what_would_help(rates) or _nothing_would_help(rates, knows_history=pool.knows_history)
    return sizing


def _points(curve: _Curve) -> list[SizingPoint]:
    return [SizingPoint(memory_factor=factor, hit_rate=rate) for factor, rate in curve.items()]


def _curve(traffic: Sequence[Traffic], factors: Sequence[float], sizes: Callable[[Capacity, float], _Sizes]) -> _Curve:
    total = np.zeros(len(factors))
    for capacity, tallies in traffic:
        memory, disk = np.array([sizes(capacity, factor) for factor in factors], float).T
        total += hits(tallies, distinct_blocks(tallies, memory, disk))
    asked = sum(tally.asked for each in traffic for tally in each.tallies)
    return dict(zip(factors, np.round(total / asked, 4).tolist(), strict=True))


def _rates(traffic: Sequence[Traffic], pool: Circumstances) -> _Rates:
    def curves(*, copies: float) -> _Curves:
        def sizes(has: Capacity, memory_factor: float, disk_factor: float) -> _Sizes:
            return memory_factor * has.memory / copies, disk_factor * has.disk

        return _Curves(
            memory=_curve(traffic, FACTORS, lambda has, factor: sizes(has, factor, 1)),
            disk=_curve(traffic, DISK_FACTORS, lambda has, factor: sizes(has, 1, factor)),
        )

    tallies = [tally for each in traffic for tally in each.tallies]
    asked, single = sum(tally.asked for tally in tallies), curves(copies=1)
    return _Rates(
        single=single,
        as_is=single if pool.policy == Keeper.name else curves(copies=max(1, pool.redundancy)),
        ceiling=_curve(traffic, [np.inf], lambda _, factor: (factor, 0))[np.inf],
        measured=round(sum(tally.found for tally in tallies) / asked, 4),
        unplaced=sum(tally.unplaced for tally in tallies) / asked,
        has_disk=any(each.capacity.disk for each in traffic),
    )


def _what_ails_the_disks(rates: _Rates, pool: Circumstances) -> str | None:
    if not rates.disks_fall_short:
        return None
    gap = f"The hit rate is {rates.measured:.0%} where the disks allow {rates.as_is.disk[1]:.0%}"
    if pool.was_held_back:
        return (
            f"{gap}, because writeRate has kept blocks from being written: "
            "raise spec.disk.writeRate, if the drives can take the wear."
        )
    if sick := next((member for member in pool.members if "disk" in member.notices), None):
        return f"{gap}, and the disk of {sick.name} is in trouble: its status has the cause and the cure."
    return None


def _what_would_help(rates: _Rates) -> str | None:
    if _disk_is_the_better_buy(rates):
        what, single, as_is = "disk", rates.single.disk, rates.as_is.disk
    else:
        what, single, as_is = "memory", rates.single.memory, rates.as_is.memory
    now, measured, factor = as_is[1], rates.measured, _best_buy(single)
    if rates.keeper_gains:
        more = f", and to {single[factor]:.0%} with {_MORE[factor].lower()} the {what}" if factor else ""
        return f"The policy keeper would raise the hit rate from {measured:.0%} to about {single[1]:.0%}{more}."
    if now - measured >= (single[factor] - single[1] if factor else WORTH_SAYING):
        allows = "the memory and disks allow" if rates.has_disk else "this memory allows"
        return (
            f"The hit rate is {measured:.0%} where {allows} {now:.0%}: "
            "the pool has just grown, or pods are slow, lost or unevenly used."
        )
    if factor:
        policy = " and the policy keeper" if single[factor] - as_is[factor] >= WORTH_SAYING else ""
        gain = f"from {single[1]:.0%} to {single[factor]:.0%}"
        return f"{_MORE[factor]} the {what}{policy} would raise the hit rate {gain}."
    if rates.ceiling - single[1] >= WORTH_SAYING:
        gain = f"from {single[1]:.0%} towards {rates.ceiling:.0%}"
        return f"It would take over {_MORE[max(single)].lower()} the {what} to raise the hit rate {gain}."
    return None


def _disk_is_the_better_buy(rates: _Rates) -> bool:
    """It is far cheaper, so it is unless the disks are small beside the memory."""
    memory, disk = rates.single
    if not rates.has_disk:
        return False
    if factor := _best_buy(memory):
        return disk[max(disk)] > memory[factor] - WORTH_SAYING and bool(_best_buy(disk))
    return True


def _nothing_would_help(rates: _Rates, *, knows_history: bool) -> str:
    what, as_is = ("disk", rates.as_is.disk) if rates.has_disk else ("memory", rates.as_is.memory)
    more = "more memory or disk" if rates.has_disk else "more memory"
    if not knows_history:
        return f"The hit rate is {rates.measured:.0%}, and it is too early to say what {more} would do."
    sentence = f"Neither {more} nor another policy would raise the hit rate of {rates.measured:.0%}"
    if rates.measured < WORTH_SAYING:
        return f"{sentence}, since the prompts do not repeat."
    if rates.measured - (as_is[0.5] - rates.unplaced) < WORTH_SAYING:
        return f"{sentence}, and half the {what} would do."
    return f"{sentence}."


def _best_buy(curve: _Curve) -> float | None:
    """Return the factor that gains the most for what it adds."""
    gains = {factor: curve[factor] - curve[1] for factor in _MORE if factor in curve}
    worthwhile = [factor for factor, gain in gains.items() if gain >= WORTH_SAYING]
    return max(worthwhile, key=lambda factor: gains[factor] / (factor - 1), default=None)
