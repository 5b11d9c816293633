"""`kvpool replay`: run a study on live daemons."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from kvpool_cli.commands.study import Output, load_study, run_study, study_options
from kvpool_cli.replay import live
from kvpool_cli.replay.live_nodes import ReplayFailed
from kvpool_common.policy import POLICIES


@click.command("replay")
@study_options(list(POLICIES))
def command(bytes_per_token: int | None, svg: Path | None, as_json: bool, **choices: Any) -> None:
    """Compare reclaim policies on a live metaserver and sidecars, with real bytes.

    WORKLOAD is demo, multi-turn, or a trace file: Mooncake's, Bailian's or AIPerf's, plain or gzipped.
    """
    study = load_study(**choices)
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):  # end as on Ctrl-C, so that no daemon is left behind
            if signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        try:
            run_study(study, live.replay_cases, Output(bytes_per_token, svg, as_json), method=live.METHOD)
        except ReplayFailed as error:
            raise click.ClickException(str(error)) from error
        except (ConnectionError, TimeoutError) as error:
            raise click.ClickException(f"A daemon stopped answering ({error}). Run it again.") from error
