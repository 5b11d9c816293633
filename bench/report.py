"""A run as JSON, and as a table in Markdown. No I/O."""

from dataclasses import dataclass, field

import numpy as np

from bench.results import OURS, Check, Row, Spread

MEANINGLESS = "its times mean nothing"

_HEADINGS = ["Measure", "kvpool", "Beside it", "Ratio and target", "Holds"]


@dataclass
class RowGroup:
    """The rows that one name of `--rows` gives."""

    rows: list[Row]
    seconds: float
    others_cores: float  # what the rest of the machine was using at the start


@dataclass
class BenchmarkRun:
    scale: str
    machine: str
    versions: dict[str, str]
    groups: dict[str, RowGroup] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups.values() for row in group.rows]


def describe(run: BenchmarkRun) -> str:
    seconds = sum(group.seconds for group in run.groups.values())
    others = sum(group.others_cores * group.seconds for group in run.groups.values()) / seconds
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    text = f"{run.machine}; {versions}. The run took {seconds / 60:.1f} minutes."
    text += f" Between its rows, other work was using {others:.1f} cores."
    return text if run.scale == "full" else f"{text} It was a {run.scale} run: {MEANINGLESS}."


def table(rows: list[Row]) -> str:
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *map(cells, rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cells(row: Row) -> list[str]:
    others = [f"{name} {_measured(row, name)}" for name in row.samples if name != OURS]
    others += [f"{name}: {why}" for name, why in row.absent.items() if name != OURS]
    if OURS not in row.samples:
        return [row.title, row.absent[OURS], "; ".join(others), "", ""]
    verdicts = [{True: "yes", False: "**no**"}[holds] for c in row.checks if (holds := row.holds(c)) is not None]
    ours = _measured(row, OURS, f" {row.unit}")
    return [row.title, ours, "; ".join(others), "; ".join(_check(row, c) for c in row.checks), ", ".join(verdicts)]


def figure(value: float) -> str:
    return np.format_float_positional(value, precision=3 if abs(value) >= 1 else 2, fractional=False, trim="-")


def _measured(row: Row, name: str, unit: str = "") -> str:
    return _spread(Spread.of(row.samples[name]), unit) + (
        f", {row.retries[name]} retried" if name in row.retries else ""
    )


def _spread(spread: Spread, suffix: str = "") -> str:
    quartiles = f" ({figure(spread.low)}-{figure(spread.high)})" if spread.low != spread.high else ""
    return f"{figure(spread.median)}{suffix}{quartiles}"


def _check(row: Row, check: Check) -> str:
    parts = [f"{_spread(row.value(check), 'x')} {check.against}"] if check.against else []
    parts += [f"{sign} {bound:g}" for sign, bound in (("≥", check.at_least), ("≤", check.at_most)) if bound is not None]
    return ", ".join(parts)
