"""What `kvpool replay` and `kvpool simulate` share: they take the same options and print the same results."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvpool_cli.commands.options import CommandFunction, quantity
from kvpool_cli.replay import report
from kvpool_cli.replay.cases import Bound, Case, Study
from kvpool_cli.replay.chart import chart
from kvpool_cli.replay.topology import Routing, Topology
from kvpool_cli.replay.trace import BadTrace, read_trace, timestamp_warning
from kvpool_cli.replay.workload import Workload, demo, multi_turn

_BUILT_IN = {"demo": demo, "multi-turn": multi_turn}
_UNLIMITED_COLUMNS = 1000

# Runs a study's cases one by one, and calls its second argument after each lookup.
Runner = Callable[[Study, Callable[[], object]], Iterator[Case]]


@dataclass(frozen=True)
class Output:
    """The flags that change only how results are shown."""

    bytes_per_token: int | None
    svg: Path | None
    as_json: bool


def study_options(known: list[str]) -> Callable[[CommandFunction], CommandFunction]:
    def policies(text: str) -> list[str]:
        by_name = {str(policy): policy for policy in known}
        names = _items(text.lower())
        for name in names:
            if name not in by_name:
                hint = " Only `kvpool simulate` has that bound." if name in set(Bound) else ""
                raise ValueError(f"{name!r} is not one of {', '.join(by_name)}.{hint}")
        return [by_name[name] for name in names]

    options = [
        click.argument("source", metavar="WORKLOAD"),
        click.option(
            "--topology",
            type=Topology.parse,
            default="2P2D",
            show_default=True,
            metavar="SHAPE",
            help="Prefill and decode nodes, as 2P6D, or mixed replicas, as 4mixed.",
        ),
        click.option(
            "--tokens",
            "sizes",
            type=_sizes,
            metavar="LIST",
            help="Capacity over all nodes, as 4M or 2M,4M,8M.  [default: the workload's own; 4M for a trace]",
        ),
        click.option(
            "--policy",
            "policies",
            type=policies,
            default=",".join(known),
            show_default=True,
            metavar="LIST",
            help="What to compare.",
        ),
        click.option(
            "--routing",
            type=click.Choice([str(routing) for routing in Routing]),
            default=str(Routing.ROUND_ROBIN),
            show_default=True,
            help="affine sends a prompt where its longest prefix went before.",
        ),
        click.option(
            "--bytes-per-token",
            type=quantity,
            metavar="BYTES",
            help="The model's KV cache per token, over all layers and ranks, as 128Ki. Adds the spec.size to write.",
        ),
        click.option(
            "--svg",
            type=click.Path(dir_okay=False, writable=True, path_type=Path),
            help="Draw redundancy over time, or with several sizes the hit rate by size.",
        ),
        click.option("--json", "as_json", is_flag=True, help="Print a list with one object per policy and size."),
    ]

    def decorate(command: CommandFunction) -> CommandFunction:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _items(text: str) -> list[str]:
    """Split at commas, and drop repeats."""
    return list(dict.fromkeys(item.strip() for item in text.strip(", ").split(",")))


def _sizes(text: str) -> list[int]:
    if any(item.startswith("0") and item.isdigit() for item in _items(text)[1:]):
        raise ValueError(f"commas separate sizes, so {text!r} is several. Write a size as 4M or 4000000.")
    return sorted({quantity(item) for item in _items(text)})


def load_study(source: str, topology: Topology, sizes: list[int] | None, policies: list[str], routing: str) -> Study:
    """Read the workload, and refuse a size that leaves a node no block."""
    workload = _BUILT_IN[source]() if source in _BUILT_IN else _trace(source)
    study = Study(workload, topology, Routing(routing), sizes or list(workload.default_sizes), policies)
    if not study.slots(study.sizes[0]):
        raise click.ClickException(
            f"{study.sizes[0]:,} tokens leave the {topology.nodes} nodes less than one block each. "
            f"Give --tokens {topology.nodes * workload.block_tokens} or more; 4M is four million."
        )
    return study


def _trace(source: str) -> Workload:
    try:
        workload = read_trace(Path(source))
    except OSError as error:
        raise click.ClickException(
            f"Cannot read {source!r}: {error.strerror}. WORKLOAD is {', '.join(_BUILT_IN)} or a trace file."
        ) from error
    except BadTrace as error:
        raise click.ClickException(f"Cannot use {source!r}: {error}") from error
    warning = timestamp_warning(workload)
    if warning:
        click.echo(f"kvpool: {warning}", err=True)
    return workload


def run_study(study: Study, runner: Runner, output: Output, *, method: str) -> None:
    """Run every case, and print the results. `method` is the sentence that says how they were obtained."""
    # Checked first, since a run can take minutes.
    if output.svg and not os.access(output.svg if output.svg.exists() else f"{output.svg.parent}/", os.W_OK):
        raise click.ClickException(f"Cannot write {str(output.svg)!r}: its folder is missing or read-only.")
    cases = _with_progress(study, runner)
    results = report.records(study, cases, bytes_per_token=output.bytes_per_token)
    if output.as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = _UNLIMITED_COLUMNS
        click.echo("\n".join([*report.heading(study, bytes_per_token=output.bytes_per_token), method]))
        console.print(report.table(results))
        click.echo("\n".join(report.advice(study, cases, bytes_per_token=output.bytes_per_token)))
    if output.svg:
        try:
            output.svg.write_text(chart(study, cases), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"Cannot write {str(output.svg)!r}: {error.strerror}.") from error


def _with_progress(study: Study, runner: Runner) -> list[Case]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    names = [f"{policy}, {report.format_tokens(tokens)} tokens" for tokens in study.sizes for policy in study.policies]
    cases = []
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(names) * len(study.workload.requests))
        running = runner(study, lambda: bar.advance(task))
        bar.update(task, description=names[0])
        for case in running:
            cases.append(case)
            bar.update(task, description=names[min(len(cases), len(names) - 1)])
    return cases
