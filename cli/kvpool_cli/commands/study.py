"""What `kvpool replay` and `kvpool simulate` share: they take the same options and print the same results."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kvpool_cli.commands.options import CommandFunction, option, quantity
from kvpool_cli.replay import disk_report, report
from kvpool_cli.replay.cases import Bound, Case, Study
from kvpool_cli.replay.chart import chart
from kvpool_cli.replay.rollout import Rollout
from kvpool_cli.replay.topology import Routing, Topology
from kvpool_cli.replay.trace import BadTrace, TimeUnit, read_trace
from kvpool_cli.replay.workload import Workload, demo, multi_turn
from kvpool_common.api.limits import MAX_MEMBERS

_BUILT_IN = {"demo": demo, "multi-turn": multi_turn}
_UNLIMITED_COLUMNS = 1000
_MAX_BLOCK_TOKENS = 1_000_000
_MS_PER_UNIT = {"": 1000, "s": 1000, "m": 60_000, "h": 3_600_000}
_ROLLOUT_EVERY_MS = 60_000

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
        option(
            "--block-tokens",
            type=click.IntRange(min=1, max=_MAX_BLOCK_TOKENS),
            metavar="TOKENS",
            help="How many tokens each of a trace's hash_ids stands for.  [default: what the trace settles]",
        ),
        option(
            "--time-unit",
            type=TimeUnit.parse,
            metavar="s|ms|us|ns",
            help="The unit of a trace's timestamps.  [default: what the trace settles]",
        ),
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
        option(
            "--disk-tokens",
            "disk_sizes",
            type=_disk_sizes,
            metavar="LIST",
            help="Capacity of the disks over all nodes, as 14M, or 0,6M,14M to compare.  [default: none]",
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
        option(
            "--rollout-at",
            "rollout_at_ms",
            type=_milliseconds,
            metavar="TIME",
            help="Also play a rollout that begins this far into the workload, as 90s or 20m, and show what it costs.",
        ),
        option(
            "--rollout-every",
            "rollout_every_ms",
            type=_milliseconds,
            metavar="TIME",
            help=f"From one sidecar's replacement to the next.  [default: {_ROLLOUT_EVERY_MS // 1000}s]",
        ),
        option("--no-surge", is_flag=True, help="In the rollout, each old sidecar leaves before the new one joins."),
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
        click.option("--json", "as_json", is_flag=True, help="Print a list with one object per policy, size and disk."),
    ]

    def decorate(command: CommandFunction) -> CommandFunction:
        for add in reversed(options):
            command = add(command)
        return command

    return decorate


def _items(text: str) -> list[str]:
    """Split at commas, and drop repeats."""
    return list(dict.fromkeys(item.strip() for item in text.strip(", ").split(",")))


def _sizes(text: str) -> list[int]:
    if any(item.startswith("0") and item.isdigit() for item in _items(text)[1:]):
        raise ValueError(f"commas separate sizes, so {text!r} is several. Write a size as 4M or 4000000.")
    return sorted({quantity(item) for item in _items(text)})


def _disk_sizes(text: str) -> list[int]:
    others = [item for item in text.split(",") if item.strip() != "0"]
    return [0] * ("0" in _items(text)) + (_sizes(",".join(others)) if others else [])


def _milliseconds(text: str) -> int:
    time = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smh]?)", text.strip())
    if time is None:
        raise ValueError(f"{text!r} is not a length of time. Write one number and its unit, such as 90s, 20m or 1.5h.")
    return round(float(time[1]) * _MS_PER_UNIT[time[2]])


def load_study(
    *,
    source: str,
    block_tokens: int | None,
    time_unit: TimeUnit | None,
    topology: Topology,
    sizes: list[int] | None,
    disk_sizes: list[int] | None,
    policies: list[str],
    routing: str,
    rollout_at_ms: int | None,
    rollout_every_ms: int | None,
    no_surge: bool,
) -> Study:
    """Read the workload, and refuse a size that leaves a node no block, or a rollout that cannot be played."""
    rollout = _rollout(rollout_at_ms, rollout_every_ms, no_surge=no_surge)
    workload = _workload(source, block_tokens, time_unit)
    sizes, disk_sizes = sizes or list(workload.default_sizes), disk_sizes or [0]
    study = Study(workload, topology, Routing(routing), sizes, policies, rollout, disk_sizes)
    for flag, tokens in (("--tokens", sizes[0]), *(("--disk-tokens", each) for each in disk_sizes if each)):
        if not study.slots(tokens):
            raise click.ClickException(
                f"{tokens:,} tokens leave the {topology.nodes} nodes less than one block each. "
                f"Give {flag} {topology.nodes * workload.block_tokens} or more; 4M is four million."
            )
    if rollout:
        _check_rollout(study, rollout)
    return study


def _rollout(at_ms: int | None, every_ms: int | None, *, no_surge: bool) -> Rollout | None:
    if at_ms is not None:
        return Rollout(at_ms, _ROLLOUT_EVERY_MS if every_ms is None else every_ms, surge=not no_surge)
    if every_ms is not None or no_surge:
        flag = "--no-surge" if no_surge else "--rollout-every"
        raise click.UsageError(f"{flag} describes a rollout. Say when that begins, as in --rollout-at 20m.")
    return None


def _check_rollout(study: Study, rollout: Rollout) -> None:
    nodes, last_ms = study.topology.nodes, study.workload.last_lookup_ms
    if rollout.end_ms(nodes) > last_ms:
        raise click.ClickException(
            f"The rollout would replace its last sidecar at {report.format_seconds(rollout.end_ms(nodes))}, but the "
            f"last request comes at {report.format_seconds(last_ms)}. Lower --rollout-at or --rollout-every."
        )
    if rollout.surge and nodes == MAX_MEMBERS:
        raise click.ClickException(f"A pool has at most {MAX_MEMBERS} nodes, and a surge adds one. Give --no-surge.")
    if all(isinstance(policy, Bound) for policy in study.policies):
        raise click.ClickException("A bound has no sidecars for a rollout to replace. Add a policy to --policy.")


def _workload(source: str, block_tokens: int | None, time_unit: TimeUnit | None) -> Workload:
    if source in _BUILT_IN:
        if block_tokens or time_unit:
            flag = "--block-tokens" if block_tokens else "--time-unit"
            raise click.UsageError(f"{flag} describes a trace file, and {source} is built in. Leave it unset.")
        return _BUILT_IN[source]()
    try:
        return read_trace(Path(source), block_tokens=block_tokens, time_unit=time_unit)
    except OSError as error:
        raise click.ClickException(
            f"Cannot read {source!r}: {error.strerror}. WORKLOAD is {', '.join(_BUILT_IN)} or a trace file."
        ) from error
    except BadTrace as error:
        raise click.ClickException(f"Cannot use {source!r}: {error}") from error


def run_study(study: Study, runner: Runner, output: Output, *, method: str) -> None:
    """Run every case, and print the results. `method` is the sentence that says how they were obtained."""
    # Checked first, since a run can take minutes.
    if output.svg and not os.access(output.svg if output.svg.exists() else f"{output.svg.parent}/", os.W_OK):
        raise click.ClickException(f"Cannot write {str(output.svg)!r}: its folder is missing or read-only.")
    cases = _with_progress(study, runner)
    results = report.records(study, cases, bytes_per_token=output.bytes_per_token)
    first = slice(len(study.sizes) * len(study.policies))  # the cases with the smallest disk, or none
    if output.as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = _UNLIMITED_COLUMNS
        click.echo("\n".join([*report.heading(study, bytes_per_token=output.bytes_per_token), method]))
        console.print(report.table(results[first]))
        click.echo("\n".join(report.advice(study, cases[first], bytes_per_token=output.bytes_per_token)))
        if study.rollout:
            click.echo(f"\n{report.rollout_heading(study)}")
            console.print(report.rollout_table(results[first]))
        if study.disk_sizes[-1]:
            console.print(report.disk_table(results))
            click.echo("\n".join(disk_report.advice(study, cases, bytes_per_token=output.bytes_per_token)))
    if output.svg:
        try:
            output.svg.write_text(chart(study, cases[first]), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"Cannot write {str(output.svg)!r}: {error.strerror}.") from error


def _with_progress(study: Study, runner: Runner) -> list[Case]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    names = [
        f"{policy}, {report.format_tokens(tokens)} tokens"
        for tokens, _ in study.capacities
        for policy in study.policies
    ]
    cases = []
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        runs = len(study.capacities) * sum(study.runs(policy) for policy in study.policies)
        task = bar.add_task("", total=runs * len(study.workload.requests))
        running = runner(study, lambda: bar.advance(task))
        bar.update(task, description=names[0])
        for case in running:
            cases.append(case)
            bar.update(task, description=names[min(len(cases), len(names) - 1)])
    return cases
