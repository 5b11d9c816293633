"""Find the unit of a trace's timestamps.

Time decides hits in one way: a block that is asked for again during its first prefill misses. Seconds that are read as
milliseconds make that happen to most of a conversation. Whole numbers prove nothing, and nor do fractions, since traces
in either unit have both. So where neither a date nor the format tells, the pace of the traffic must.
"""

from enum import Enum
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from kvpool_cli.replay.trace.block_size import BAILIAN_BLOCK_TOKENS, has_bailian_fields
from kvpool_cli.replay.trace.rows import MAX_DAYS, BadTrace, Row
from kvpool_cli.replay.workload import Workload, WorkloadRequest

DAY_MS = 86_400_000

_DATES = 1.5e12, 2.2e12  # in milliseconds since 1970: from 2017 to 2039
_WEEK_MS = 7 * DAY_MS
_FEW_ROWS = 200
_SAME_HIT_RATE = 0.005
_SAME_UNHURRIED_HIT_RATE = 0.02  # a few minutes of a real trace can lose this much to one burst
_UNHURRIED_GAP_MS = 50  # between requests, on average; as seconds, about a request a minute
_LONG_TRACE_PREFILLS = 100
# A block's wait for its second use. As seconds, these would be an hour, and 17 minutes in a trace with little traffic.
_LONG_WAIT_MS = 3600
_LONG_UNHURRIED_WAIT_MS = 1000
_ENOUGH_FOLLOW_UPS = 20
_FOLLOW_UP_SHARE = 0.1  # of the requests
# Retries and parallel branches look like follow-ups that come too early. This share of either is put down to them.
_STRAY_FOLLOW_UPS = 0.2
_STRAY_REQUESTS = 0.01


class TimeUnit(Enum):
    """The value is the unit's length in milliseconds."""

    SECONDS = 1e3
    MILLISECONDS = 1.0
    MICROSECONDS = 1e-3
    NANOSECONDS = 1e-6

    @classmethod
    def parse(cls, text: str) -> "TimeUnit":
        by_name = dict(zip(("s", "ms", "us", "ns"), cls, strict=True)) | {str(unit): unit for unit in cls}
        unit = by_name.get(text.strip().lower())
        if unit is None:
            raise ValueError(f"{text!r} is not a unit of time. Give s, ms, us or ns.")
        return unit

    def __str__(self) -> str:
        return self.name.lower()


def unit_from_form(rows: list[Row], block_tokens: int) -> TimeUnit | None:
    """Return the unit in which the timestamps are dates, or else that of the format, if the fields show one."""
    timestamps = _timestamps(rows)
    first, last = min(timestamps), max(timestamps)
    for unit in TimeUnit:
        if _DATES[0] <= first * unit.value and last * unit.value <= _DATES[1]:
            return unit
    if len(timestamps) < len(rows):  # AIPerf's sessions
        return TimeUnit.MILLISECONDS
    if block_tokens == BAILIAN_BLOCK_TOKENS and has_bailian_fields(rows):
        # Bailian's traces are two hours long. One that would span days may be a copy in milliseconds.
        return TimeUnit.SECONDS if (last - first) * TimeUnit.SECONDS.value <= DAY_MS else None
    return None


def unit_from_traffic(rows: list[Row], *, as_ms: Workload, as_seconds: Workload) -> TimeUnit:
    """Choose between two readings of the same rows, or refuse to."""
    if as_ms.last_lookup_ms > MAX_DAYS * DAY_MS:
        return TimeUnit.MILLISECONDS  # too long in either unit, which the caller reports
    # A follow-up has the answer to the prompt that it extends, and so cannot come during that prompt's prefill.
    waits = _follow_up_waits(as_seconds)
    early = np.count_nonzero(waits < TimeUnit.SECONDS.value)  # too early, if the timestamps are milliseconds
    many = len(waits) >= max(_ENOUGH_FOLLOW_UPS, _FOLLOW_UP_SHARE * len(as_seconds.requests))
    strays = max(_STRAY_FOLLOW_UPS * len(waits), _STRAY_REQUESTS * len(as_seconds.requests))
    if many and early > len(waits) / 2:
        # Whole numbers could also just count the requests.
        if any(timestamp % 1 for timestamp in _timestamps(rows)) and np.median(waits) > 1:
            return TimeUnit.SECONDS
    elif (
        as_seconds.last_lookup_ms > MAX_DAYS * DAY_MS
        or _unit_hardly_matters(as_ms, as_seconds)
        or (early <= strays and _too_slow_for_seconds(rows, as_ms, as_seconds))
    ):
        return TimeUnit.MILLISECONDS
    raise BadTrace(
        f"its timestamps may be seconds or milliseconds, and the results depend on which. It spans "
        f"{as_seconds.last_lookup_ms / 1000:,.10g} of them. Give --time-unit s or --time-unit ms."
    )


def _timestamps(rows: list[Row]) -> list[float]:
    return [row.fields.timestamp for row in rows if row.fields.timestamp is not None]


def _unit_hardly_matters(as_ms: Workload, as_seconds: Workload) -> bool:
    if not as_seconds.best_hit_rate:
        return True
    lost = as_seconds.best_hit_rate - as_ms.best_hit_rate
    if _unhurried(as_ms):
        return lost <= _SAME_UNHURRIED_HIT_RATE
    # Many prefills at once also change what a small pool holds, unless they are a small part of the trace.
    long = as_ms.last_lookup_ms >= _LONG_TRACE_PREFILLS * fmean(map(_prefill_ms, as_ms.requests))
    return long and lost <= _SAME_HIT_RATE


def _too_slow_for_seconds(rows: list[Row], as_ms: Workload, as_seconds: Workload) -> bool:
    """A day's trace in seconds may well reuse its blocks after hours. So a mistake must be cheap, or most unlikely."""
    is_cheap = as_seconds.best_hit_rate - as_ms.best_hit_rate <= _SAME_UNHURRIED_HIT_RATE
    is_written_by_hand = len(rows) <= _FEW_ROWS
    is_unlikely = (is_written_by_hand or as_seconds.last_lookup_ms > _WEEK_MS) and not any(
        timestamp % 1 for timestamp in _timestamps(rows)
    )
    if not (is_cheap or is_unlikely):
        return False
    return _typical_wait_ms(as_ms) >= (_LONG_UNHURRIED_WAIT_MS if _unhurried(as_ms) else _LONG_WAIT_MS)


def _unhurried(workload: Workload) -> bool:
    return workload.last_lookup_ms >= _UNHURRIED_GAP_MS * (len(workload.requests) - 1)


def _typical_wait_ms(workload: Workload) -> float:
    """Return the median time from a block's first use to its second. A system prompt counts once, like any block."""
    first, second = _first_use_ms(workload), np.zeros(workload.block_count, np.int64)
    for request in reversed(workload.requests):
        second[request.prompt[first[request.prompt] < request.lookup_ms]] = request.lookup_ms
    used_again = second > 0
    return float(np.median(second[used_again] - first[used_again])) if used_again.any() else 0


def _follow_up_waits(workload: Workload) -> NDArray[np.float64]:
    """For each request that extends an earlier prompt, return the time between them, in prefills of the earlier one."""
    first = _first_use_ms(workload)
    ending_with: dict[int, WorkloadRequest] = {}
    waits = []
    for request in workload.requests:
        known = np.count_nonzero(first[request.prompt] < request.lookup_ms)
        earlier = ending_with.pop(int(request.prompt[known - 1]), None) if 0 < known < len(request.prompt) else None
        if earlier:
            waits.append((request.lookup_ms - earlier.lookup_ms) / _prefill_ms(earlier))
        if known < len(request.prompt):  # a prompt with nothing new may be a system prompt, which anyone can extend
            ending_with[int(request.prompt[-1])] = request
    return np.array(waits)


def _first_use_ms(workload: Workload) -> NDArray[np.int64]:
    first = np.zeros(workload.block_count, np.int64)
    for request in reversed(workload.requests):
        first[request.prompt] = request.lookup_ms
    return first


def _prefill_ms(request: WorkloadRequest) -> int:
    return request.save_ms - request.lookup_ms
