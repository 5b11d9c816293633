"""Rows of speeds as a bar chart. No I/O."""

from bench.report import figure
from bench.results import OURS, Row, Spread
from kvpool_cli.svg import Svg

_TITLE = "Copy speeds of kvpool, the hardware and the peers"

# In pixels.
_WIDTH, _MARGIN = 720, 12
_BARS_LEFT, _LONGEST_BAR = 120, 520
_HEADING_HEIGHT, _LINE_HEIGHT, _BAR_HEIGHT = 30, 17, 14

_INK = "#1c2530"
_COLOURS = {OURS: "#0b6bcb", "Mooncake": "#d9822b", "LMCache": "#3a9c6e"}
_LIMIT_COLOUR = "#9aa3ad"


def chart(rows: list[Row]) -> str:
    """A bar is a median, and the line across its end spans the quartiles."""
    pixels_per_unit = _LONGEST_BAR / max(Spread.of(taken).high for row in rows for taken in row.samples.values())
    height = sum(_HEADING_HEIGHT + _LINE_HEIGHT * len(row.samples) for row in rows) + _MARGIN
    svg = Svg(_TITLE, width=_WIDTH, height=height, font_size=12, text_colour=_INK)
    y = 0
    for row in rows:
        y += _HEADING_HEIGHT
        svg.add("text", f"{row.title} ({row.unit})", x=_MARGIN, y=y - 7, font_weight="bold")
        for name, taken in row.samples.items():
            _add_bar(svg, name, Spread.of(taken), y, pixels_per_unit)
            y += _LINE_HEIGHT
    return svg.to_xml()


def _add_bar(svg: Svg, name: str, spread: Spread, y: int, pixels_per_unit: float) -> None:
    low, median, high = (round(value * pixels_per_unit) for value in spread)
    svg.add("text", name, x=_BARS_LEFT - 8, y=y + 11, text_anchor="end")
    svg.add("rect", x=_BARS_LEFT, y=y, width=median, height=_BAR_HEIGHT, fill=_COLOURS.get(name, _LIMIT_COLOUR))
    svg.add("path", d=f"M{_BARS_LEFT + low} {y + _BAR_HEIGHT // 2}H{_BARS_LEFT + high}", stroke=_INK)
    svg.add("text", figure(spread.median), x=_BARS_LEFT + high + 6, y=y + 11)
