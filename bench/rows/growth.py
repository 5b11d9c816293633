"""Whether ten times the entries cost more for each key, or bring long pauses.

Two live daemons are compared, a small one and a large one. The most CPU during one call covers their filling too, and
so bounds the longest pause.
"""

from collections.abc import Callable, Sequence

from bench.results import OURS, Check, Row, interleave
from bench.scale import KEYS_PER_CALL, Scale
from bench.usage import CpuMeter


def growth_row(
    title: str, entries: str, sizes: tuple[int, int], trials: Sequence[Callable[[], float]], scale: Scale
) -> Row:
    """Each trial, the small size's and the large one's, returns the CPU seconds of a round of calls."""
    small, large = (f"{size / 1e6:g} million" for size in sizes)
    spent = interleave({OURS: trials[1], small: trials[0]}, scale.rounds)
    keys = scale.calls_per_round * KEYS_PER_CALL
    per_key = {name: [each / keys * 1e9 for each in seconds] for name, seconds in spent.items()}
    return Row(f"{title}, {large} {entries}", "ns", per_key, [Check(small, at_most=1.5)])


def pause_row(daemon: str, meters: Sequence[CpuMeter]) -> Row:
    longest = max(meter.longest_call for meter in meters)
    return Row(f"{daemon}, most CPU during one call", "ms", {OURS: [longest * 1e3]}, [Check(at_most=25)])
