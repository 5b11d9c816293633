"""Measure the chosen rows, print their table, and write the samples as JSON."""

import dataclasses
import os
import pkgutil
import platform
import signal
import sys
import time
from importlib import metadata
from pathlib import Path

import click
import msgspec
import psutil
from rich.console import Console
from rich.markdown import Markdown

from bench.contender import ContenderFailed
from bench.report import BenchmarkRun, RowGroup, describe, table
from bench.results import WrongResult
from bench.scale import FULL, TINY, Scale
from bench.testbed import PEERS_BIN, ROOT

_ISOLATED = "KVPOOL_BENCH_ISOLATED"

# For each name of --rows, the function in `bench.rows` that measures them.
GROUPS = {
    "local": "copies:measure_local",
    "peer": "copies:measure_remote",
    "owners": "owners:measure",
    "hand-over": "hand_over:measure",
    "disk": "disk:measure",
    "disk-busy": "disk_busy:measure",
    "disk-adoption": "disk_adoption:measure",
    "lookup": "lookup:measure",
    "metaserver": "directory:measure_speed",
    "metaserver-capacity": "fleet:measure_capacity",
    "metaserver-recovery": "fleet:measure_recovery",
    "metaserver-memory": "directory:measure_memory",
    "metaserver-growth": "directory:measure_growth",
    "sidecar-growth": "sidecar:measure_growth",
    "idle": "sidecar:measure_idle",
    "sizing": "sizing:measure",
    "vllm": "vllm:measure",
    "vllm-slow-link": "slow_link:measure",
    "vllm-events": "vllm:measure_with_events",
    "events": "events:measure",
    "planning": "planning:measure",
    "gpu": "gpu:measure",
}


@click.command(help=__doc__)
@click.option("--rows", default=",".join(GROUPS), help=f"Some of {', '.join(GROUPS)}, with commas. Default: all.")
@click.option("--tiny", is_flag=True, help="Check the results at a small size. The times mean nothing.")
@click.option("--peers/--no-peers", default=True, help="Whether Mooncake Store and LMCache take part.")
@click.option("--json", "output", type=click.Path(dir_okay=False, path_type=Path), default=ROOT / "build/bench.json")
@click.option("--update", is_flag=True, help="Keep the other rows that the JSON file has.")
@click.option(
    "--disk-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=FULL.disk_dir,
    help="A folder on the disk that the disk's rows measure. Default: build/.",
)
def main(rows: str, tiny: bool, peers: bool, output: Path, update: bool, disk_dir: Path) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders are ended too
    names = [name.strip() for name in rows.split(",")]
    unknown = [name for name in names if name not in GROUPS]
    if unknown:
        raise click.ClickException(f"There are no rows named {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    if peers and not PEERS_BIN.exists():
        raise click.ClickException("The peers are not installed. Run `make bench`, or pass --no-peers.")
    if peers and _ISOLATED not in os.environ:
        _start_again_without_network()
    scale = dataclasses.replace(TINY if tiny else FULL, peers=peers, disk_dir=disk_dir)
    run = BenchmarkRun(scale.name, _machine(), _versions(peers))
    if update and output.exists():
        earlier = msgspec.json.decode(output.read_bytes(), type=BenchmarkRun)
        if (earlier.scale, earlier.machine) != (run.scale, run.machine):
            raise click.ClickException(f"{output} is from another machine or size. Leave out --update.")
        run.groups, run.versions = earlier.groups, earlier.versions | run.versions
    output.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        click.echo(f"Measuring {name}...", err=True)
        try:
            run.groups[name] = _measure(name, scale)
        except (WrongResult, ContenderFailed) as error:
            click.echo("\n".join([*getattr(error, "__notes__", []), f"{name}: {error}"]), err=True)
            run.groups.pop(name, None)
        run.groups = {name: run.groups[name] for name in GROUPS if name in run.groups}
        output.write_bytes(msgspec.json.encode(run))
    if run.groups:
        _show(run)
        click.echo(f"The samples are in {output}.", err=True)
    failed = [name for name in names if name not in run.groups]
    if failed:
        raise click.ClickException(f"These rows failed, as said above: {', '.join(failed)}.")


def _show(run: BenchmarkRun) -> None:
    text, console = f"{table(run.rows)}\n\n{describe(run)}", Console()
    if console.is_terminal:
        console.print(Markdown(text))
    else:
        click.echo(text)


def _start_again_without_network() -> None:
    """Mooncake listens on every interface, whatever it is told. In this namespace there is only loopback."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", command, os.environ | {_ISOLATED: "1"})


def _measure(name: str, scale: Scale) -> RowGroup:
    start = time.monotonic()
    others = _busy_cores()
    rows = list(pkgutil.resolve_name(f"bench.rows.{GROUPS[name]}")(scale))
    return RowGroup(rows, time.monotonic() - start, others)


def _busy_cores() -> float:
    return sum(psutil.cpu_percent(0.5, percpu=True)) / 100


def _machine() -> str:
    model = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if ":" in line and "name" in line)
    memory = psutil.virtual_memory().total / 2**30
    kernel = platform.release().split("-")[0]
    return f"{psutil.cpu_count()} cores of {model.partition(': ')[2]}, {memory:.0f} GiB, Linux {kernel}"


def _versions(peers: bool) -> dict[str, str]:
    versions = {"Python": platform.python_version(), "NIXL": metadata.version("nixl-cu12")}
    path = list(map(str, PEERS_BIN.parent.glob("lib/*/site-packages")))
    if peers:
        for name, package in {"Mooncake": "mooncake-transfer-engine-non-cuda", "LMCache": "lmcache"}.items():
            versions[name] = next(iter(metadata.distributions(name=package, path=path))).version
    return versions


if __name__ == "__main__":
    main()
