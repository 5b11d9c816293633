"""Rows of speeds as an SVG bar chart. No I/O."""

from html import escape

from bench.report import figure
from bench.results import OURS, Row, Spread

_WIDTH, _LEFT, _LONGEST, _BAR, _GAP = 720, 120, 520, 17, 30
_COLOURS = {OURS: "#0b6bcb", "Mooncake": "#d9822b", "LMCache": "#3a9c6e"}
_LIMIT_COLOUR = "#9aa3ad"


def chart(rows: list[Row]) -> str:
    """A bar is a median, and the line across its end spans the quartiles."""
    pixels = _LONGEST / max(Spread.of(taken).high for row in rows for taken in row.samples.values())
    shapes, y = [], 0
    for row in rows:
        y += _GAP
        shapes.append(f'<text x="12" y="{y - 7}" font-weight="bold">{escape(row.title)} ({escape(row.unit)})</text>')
        for name, taken in row.samples.items():
            shapes += _bar(name, Spread.of(taken), y, pixels)
            y += _BAR
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 12}" width="{_WIDTH}" role="img" '
            'font-family="sans-serif" font-size="12" fill="#1c2530">',
            "<title>Copy speeds of kvpool, the hardware and the peers</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(name: str, spread: Spread, y: int, pixels: float) -> list[str]:
    low, median, high = (round(value * pixels) for value in spread)
    return [
        f'<text x="{_LEFT - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
        f'<rect x="{_LEFT}" y="{y}" width="{median}" height="14" fill="{_COLOURS.get(name, _LIMIT_COLOUR)}"/>',
        f'<path d="M{_LEFT + low} {y + 7}H{_LEFT + high}" stroke="#1c2530"/>',
        f'<text x="{_LEFT + high + 6}" y="{y + 11}">{figure(spread.median)}</text>',
    ]
