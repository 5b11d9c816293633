"""`kvpool simulate`: run a study in this process, with no daemon."""

from pathlib import Path
from typing import Any

import click

from kvpool_cli.commands.study import Output, load_study, run_study, study_options
from kvpool_cli.replay.cases import Bound, simulate_cases
from kvpool_common.policy import POLICIES


@click.command("simulate")
@study_options([*POLICIES, *Bound])
def command(bytes_per_token: int | None, svg: Path | None, as_json: bool, **choices: Any) -> None:
    """Find the memory and the policy that a workload needs, on a virtual clock.

    WORKLOAD is demo, multi-turn, or a trace file: Mooncake's, Bailian's or AIPerf's, plain or gzipped.
    """
    method = "Simulated with the daemons' own pool and directory. No bytes move."
    run_study(load_study(**choices), simulate_cases, Output(bytes_per_token, svg, as_json), method=method)
