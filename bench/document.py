"""Write the table and the chart of docs/evidence/benchmarks.md from a run's JSON."""

from dataclasses import replace
from pathlib import Path

import click
import msgspec

from bench.chart import chart
from bench.report import MEANINGLESS, BenchmarkRun, cells, describe
from bench.results import OURS, Check, Row
from bench.rows.copies import PYTHON_CLIENT
from bench.testbed import ROOT

START, END = "<!-- `make bench-docs` writes from here -->", "<!-- to here -->"

_IMAGE = "![Copy speeds of kvpool, the hardware and the peers](benchmarks.svg)"
_CHARTED = ["local", "peer", "gpu"]  # names of --rows
_HEADINGS = ["Measure", "kvpool", "Beside it", "Ratio"]


@click.command(help=__doc__)
@click.argument("samples", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--docs", type=click.Path(exists=True, file_okay=False, path_type=Path), default=ROOT / "docs/evidence")
@click.option("--update", is_flag=True, help="Write only the run's rows, and keep the page's others and its chart.")
def main(samples: Path, docs: Path, update: bool) -> None:
    try:
        run = msgspec.json.decode(samples.read_bytes(), type=BenchmarkRun)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{samples} is not what `make bench` writes: {error}.") from error
    page = docs / "benchmarks.md"
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    earlier, found, after = rest.partition(END)
    if not found:
        raise click.ClickException(f"{page} lacks the lines {START} and {END}. Put them back.")
    speeds = [row for name in _CHARTED if name in run.groups for row in run.groups[name].rows if OURS in row.samples]
    speeds = [row for row in speeds if not row.title.endswith(PYTHON_CLIENT)]
    if update:
        if speeds:
            raise click.ClickException(f"{samples} has rows that the chart shows. Measure all, and leave out --update.")
        if run.machine not in earlier or (run.scale != "full") != (MEANINGLESS in earlier):
            raise click.ClickException(f"{page} is from another machine or size. Measure all, and leave out --update.")
        text = _with_rows(earlier.strip(), run.rows)
    else:
        if not speeds:
            raise click.ClickException(f"{samples} has no speeds to chart. Measure the rows `local` too, or --update.")
        (docs / "benchmarks.svg").write_text(chart(speeds), encoding="utf-8")
        empty_table = "\n".join(map(_line, [_HEADINGS, ["---"] * len(_HEADINGS)]))
        text = _with_rows("\n\n".join([describe(run), _IMAGE, empty_table]), run.rows)
    page.write_text(before + "\n\n".join([START, text, END]) + after, encoding="utf-8")


def _with_rows(text: str, rows: list[Row]) -> str:
    """The text ends with the table. A row takes the place of the line with its title, or else comes last."""
    new = {f"| {row.title}": _line(_figures(row)) for row in rows}
    lines = [new.pop(line.partition(" | ")[0], line) for line in text.splitlines()]
    return "\n".join([*lines, *new.values()])


def _line(texts: list[str]) -> str:
    return f"| {' | '.join(texts)} |"


def _figures(row: Row) -> list[str]:
    """Return a row's cells without its targets and verdicts, which are for developers and not for users."""
    ratios = [Check(check.against) for check in row.checks if check.against]
    return cells(replace(row, checks=ratios))[: len(_HEADINGS)]


if __name__ == "__main__":
    main()
