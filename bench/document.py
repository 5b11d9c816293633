"""Write the table and the chart of docs/evidence/benchmarks.md from a run's JSON."""

from dataclasses import replace
from pathlib import Path

import click
import msgspec

from bench.chart import chart
from bench.report import BenchmarkRun, cells, describe
from bench.results import OURS, Check, Row
from bench.testbed import ROOT

START, END = "<!-- `make bench-docs` writes from here -->", "<!-- to here -->"

_IMAGE = "![Copy speeds of kvpool, the hardware and the peers](benchmarks.svg)"
_HEADINGS = ["Measure", "kvpool", "Beside it", "Ratio"]


@click.command(help=__doc__)
@click.argument("samples", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--docs", type=click.Path(exists=True, file_okay=False, path_type=Path), default=ROOT / "docs/evidence")
def main(samples: Path, docs: Path) -> None:
    try:
        run = msgspec.json.decode(samples.read_bytes(), type=BenchmarkRun)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{samples} is not what `make bench` writes: {error}.") from error
    page = docs / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    speeds = [row for row in run.rows if row.unit == "GB/s" and OURS in row.samples]
    if not found:
        raise click.ClickException(f"{page} lacks the lines {START} and {END}. Put them back.")
    if not speeds:
        raise click.ClickException(f"{samples} has no speeds to chart. Measure the rows `local` too.")
    (docs / "benchmarks.svg").write_text(chart(speeds), encoding="utf-8")
    page.write_text(
        before + "\n\n".join([START, describe(run), _IMAGE, _table(run.rows), END]) + after, encoding="utf-8"
    )


def _table(rows: list[Row]) -> str:
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_figures, rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figures(row: Row) -> list[str]:
    """Return a row's cells without its targets and verdicts, which are for developers and not for users."""
    ratios = [Check(check.against) for check in row.checks if check.against]
    return cells(replace(row, checks=ratios))[: len(_HEADINGS)]


if __name__ == "__main__":
    main()
