"""Draw a study as an SVG: redundancy over time for one size, and hit rate by size for several. No I/O."""

import math
from typing import NamedTuple

from kvpool_cli.replay.cases import Bound, Case, Study
from kvpool_cli.replay.driver import SAMPLE_MS
from kvpool_cli.replay.report import format_tokens
from kvpool_cli.svg import Svg
from kvpool_common.policy import POLICIES

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 620, 60, 344  # the edges of the grid
_MOST_POINTS = 1000
_INK, _GRID = "#222222", "#e4e4e4"
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_POLICY_COLOURS = ["#d55e00", "#0072b2", "#009e73", "#e69f00", "#56b4e9", "#000000"]
_BOUND_COLOURS = {Bound.GLOBAL_LRU: "#666666", Bound.BELADY: "#cc79a7"}

Lines = dict[str, list[tuple[float, float]]]  # the points of each policy or bound


class _Axis(NamedTuple):
    title: str
    ticks: dict[float, str]  # the first and the last are its ends

    def pixel(self, value: float, start: int, end: int) -> float:
        """Return where `value` lies, if the axis runs from pixel `start` to pixel `end`."""
        low, high = min(self.ticks), max(self.ticks)
        return round(start + (value - low) / ((high - low) or 1) * (end - start), 1)


def chart(study: Study, cases: list[Case]) -> str:
    subtitle = f"{study.workload.name} on {study.topology}, {study.routing} routing"
    if len(study.sizes) > 1:
        return _hit_rate_by_size(study, cases, subtitle)
    return _redundancy_over_time(cases, f"{subtitle}, {format_tokens(study.sizes[0])} tokens")


def _hit_rate_by_size(study: Study, cases: list[Case], subtitle: str) -> str:
    lines: Lines = {policy: [] for policy in study.policies}
    for case in cases:
        lines[case.policy].append((math.log(case.tokens), 100 * case.outcome.hit_rate))
    sizes = _Axis("Tokens over all nodes", {math.log(tokens): format_tokens(tokens) for tokens in study.sizes})
    hit_rates = _axis_from_zero("Hit rate (%)", [y for points in lines.values() for _, y in points])
    svg = _empty_chart("Hit rate by size", subtitle, sizes, hit_rates)
    _add_lines(svg, lines, sizes, hit_rates, dots=True)
    return svg.to_xml()


def _redundancy_over_time(cases: list[Case], subtitle: str) -> str:
    lines: Lines = {}
    for case in cases:
        stride = 1 + len(case.outcome.samples) // _MOST_POINTS
        samples = list(enumerate(case.outcome.samples))[::stride]
        lines[case.policy] = [(number * SAMPLE_MS / 60_000, average) for number, average in samples if average]
    minutes = _axis_from_zero("Minutes of workload time", [x for points in lines.values() for x, _ in points])
    copies = _axis_from_zero("Copies per block", [y for points in lines.values() for _, y in points])
    svg = _empty_chart("Redundancy over time", subtitle, minutes, copies)
    _add_lines(svg, lines, minutes, copies, dots=False)
    return svg.to_xml()


def _axis_from_zero(title: str, values: list[float]) -> _Axis:
    """It reaches the largest value in at most eight steps of 1, 2 or 5 times a power of ten."""
    top = max(values, default=0) or 1
    power = 10 ** math.floor(math.log10(top / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 8)
    return _Axis(title, {n * step: f"{n * step:g}" for n in range(math.ceil(top / step) + 1)})


def _empty_chart(title: str, subtitle: str, x_axis: _Axis, y_axis: _Axis) -> Svg:
    svg = Svg(f"{title}: {subtitle}", width=_WIDTH, height=_HEIGHT, font_size=13, text_colour=_INK)
    svg.add("text", title, x=_LEFT, y=24, font_size=16, font_weight="bold")
    svg.add("text", subtitle, x=_LEFT, y=43)
    for value, label in x_axis.ticks.items():
        x = x_axis.pixel(value, _LEFT, _RIGHT)
        svg.add("line", x1=x, x2=x, y1=_TOP, y2=_BOTTOM, stroke=_GRID)
        svg.add("text", label, x=x, y=_BOTTOM + 19, text_anchor="middle")
    for value, label in y_axis.ticks.items():
        y = y_axis.pixel(value, _BOTTOM, _TOP)
        svg.add("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID)
        svg.add("text", label, x=_LEFT - 8, y=y + 4, text_anchor="end")
    svg.add("text", x_axis.title, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 42, text_anchor="middle")
    svg.add("text", y_axis.title, transform=f"translate(20 {(_TOP + _BOTTOM) / 2}) rotate(-90)", text_anchor="middle")
    return svg


def _colour(policy: str) -> str:
    """A policy's colour follows from its place in the registry, so it is the same in every chart."""
    if isinstance(policy, Bound):
        return _BOUND_COLOURS[policy]
    return _POLICY_COLOURS[list(POLICIES).index(policy) % len(_POLICY_COLOURS)]


def _add_lines(svg: Svg, lines: Lines, x_axis: _Axis, y_axis: _Axis, *, dots: bool) -> None:
    """Draw each line, and its entry in the legend. A bound's is dashed."""
    for row, (policy, points) in enumerate(lines.items()):
        colour = _colour(policy)
        dashes = "6 4" if isinstance(policy, Bound) else "none"
        pen = {"stroke": colour, "stroke_width": "2", "stroke_dasharray": dashes}
        pixels = [(x_axis.pixel(x, _LEFT, _RIGHT), y_axis.pixel(y, _BOTTOM, _TOP)) for x, y in points]
        svg.add("polyline", points=" ".join(f"{x},{y}" for x, y in pixels), fill="none", **pen)
        if dots:
            for x, y in pixels:
                svg.add("circle", cx=x, cy=y, r=3, fill=colour)
        legend_y = _TOP + 8 + 22 * row
        svg.add("line", x1=_RIGHT + 16, x2=_RIGHT + 42, y1=legend_y, y2=legend_y, **pen)
        svg.add("text", str(policy), x=_RIGHT + 48, y=legend_y + 4)
