"""Draw a study as an SVG: redundancy over time for one size, and hit rate by size for several. No I/O."""

import math
from collections.abc import Callable
from typing import NamedTuple
from xml.etree import ElementTree

from kvpool_cli.replay.cases import Bound, Case, Study
from kvpool_cli.replay.driver import SAMPLE_MS
from kvpool_cli.replay.report import format_tokens
from kvpool_common.policy import Policy

_WIDTH, _HEIGHT = 760, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 620, 60, 344
_MOST_POINTS = 1000
_INK, _GRID = "#222222", "#e4e4e4"
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS: dict[Policy | Bound, str] = {
    Policy.LRU: "#d55e00",
    Policy.TWO_CLASS: "#0072b2",
    Policy.KEEPER: "#009e73",
    Bound.GLOBAL_LRU: "#666666",
    Bound.BELADY: "#cc79a7",
}

Lines = dict[Policy | Bound, list[tuple[float, float]]]


class _Axis(NamedTuple):
    title: str
    ticks: dict[float, str]  # the first and the last are its ends

    def scale(self, start: int, end: int) -> Callable[[float], float]:
        low, high = min(self.ticks), max(self.ticks)
        return lambda value: round(start + (value - low) / ((high - low) or 1) * (end - start), 1)


def chart(study: Study, cases: list[Case]) -> str:
    name = "".join(filter(str.isprintable, study.workload.name))  # XML has no way to write the others
    setting = f"{name} on {study.topology}, {study.routing} routing"
    lines: Lines = {policy: [] for policy in study.policies}
    if len(study.sizes) > 1:
        for case in cases:
            lines[case.policy].append((math.log(case.tokens), 100 * case.outcome.hit_rate))
        sizes = _Axis("Tokens over all nodes", {math.log(tokens): format_tokens(tokens) for tokens in study.sizes})
        return _draw("Hit rate by size", setting, sizes, _round_axis("Hit rate (%)", lines, 1), lines, dots=True)
    for case in cases:
        samples = list(enumerate(case.outcome.samples))[:: 1 + len(case.outcome.samples) // _MOST_POINTS]
        lines[case.policy] = [(number * SAMPLE_MS / 60_000, average) for number, average in samples if average]
    minutes, copies = _round_axis("Minutes of workload time", lines, 0), _round_axis("Copies per block", lines, 1)
    setting += f", {format_tokens(study.sizes[0])} tokens"
    return _draw("Redundancy over time", setting, minutes, copies, lines, dots=False)


def _round_axis(title: str, lines: Lines, coordinate: int) -> _Axis:
    """From zero, in at most eight steps of 1, 2 or 5 times a power of ten."""
    top = max((point[coordinate] for points in lines.values() for point in points), default=0) or 1
    power = 10 ** math.floor(math.log10(top / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 8)
    return _Axis(title, {n * step: f"{n * step:g}" for n in range(math.ceil(top / step) + 1)})


def _draw(title: str, setting: str, across: _Axis, up: _Axis, lines: Lines, *, dots: bool) -> str:
    size = {"width": str(_WIDTH), "height": str(_HEIGHT)}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
    svg.attrib.update({"role": "img", "font-family": "sans-serif", "font-size": "13", "fill": _INK})

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(svg, tag, named).text = text

    add("title", f"{title}: {setting}")
    add("rect", fill="white", **size)
    add("text", title, x=_LEFT, y=24, font_size=16, font_weight="bold")
    add("text", setting, x=_LEFT, y=43)
    x_of, y_of = across.scale(_LEFT, _RIGHT), up.scale(_BOTTOM, _TOP)
    for value, label in across.ticks.items():
        add("line", x1=x_of(value), x2=x_of(value), y1=_TOP, y2=_BOTTOM, stroke=_GRID)
        add("text", label, x=x_of(value), y=_BOTTOM + 19, text_anchor="middle")
    for value, label in up.ticks.items():
        add("line", x1=_LEFT, x2=_RIGHT, y1=y_of(value), y2=y_of(value), stroke=_GRID)
        add("text", label, x=_LEFT - 8, y=y_of(value) + 4, text_anchor="end")
    add("text", across.title, x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 42, text_anchor="middle")
    add("text", up.title, transform=f"translate(20 {(_TOP + _BOTTOM) / 2}) rotate(-90)", text_anchor="middle")
    for row, (policy, points) in enumerate(lines.items()):
        colour, y = _COLOURS[policy], _TOP + 8 + 22 * row
        pen = {
            "stroke": colour,
            "stroke_width": "2",
            "stroke_dasharray": "6 4" if isinstance(policy, Bound) else "none",
        }
        add("polyline", points=" ".join(f"{x_of(a)},{y_of(b)}" for a, b in points), fill="none", **pen)
        for a, b in points if dots else ():
            add("circle", cx=x_of(a), cy=y_of(b), r=3, fill=colour)
        add("line", x1=_RIGHT + 16, x2=_RIGHT + 42, y1=y, y2=y, **pen)
        add("text", str(policy), x=_RIGHT + 48, y=y + 4)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
