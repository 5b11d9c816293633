"""`make storm`: crowd real engines, and compare every answer with that of an engine without kvpool.

At the end of a round, each block in the pools and on their disks is compared with a cold computation of it.

The CPU's runner has no async scheduling and no drafts: `tests/engine/hybrid/test_crowds.py` covers those. Nothing
crowds an engine of several ranks, or one with streaming input.
"""

import dataclasses
import signal
import sys
import time
from collections import Counter

import click

from harness.engine.nursery import Nursery
from harness.engine.releases import RELEASE
from tests.storm.plan import Round
from tests.storm.rounds import FAULTS, play

_GUARDS = ("early-flush", "live-table", "lora-change")
_SLOW_SHARE = 5  # a round that computes token by token gives this many times fewer answers


@click.command(context_settings={"show_default": True})
@click.option("--seed", "seeds", type=int, multiple=True, default=range(10), help="One round for each.")
@click.option("--answers", type=click.IntRange(1), default=1500, help="Of a round; a fifth as many in bfloat16.")
@click.option("--clients", type=click.IntRange(1), default=32)
@click.option("--disks/--no-disks", default=True, help="Half the memory, over disks on one volume.")
@click.option("--without", type=click.Choice(_GUARDS), help="Take a guard out: it must fail.")
def main(seeds, answers, clients, disks, without):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines and daemons are stopped
    print(f"vLLM {RELEASE}")
    total = Counter()
    with Nursery() as nursery:
        for seed in seeds:
            plan, started = Round(seed, answers, clients, disks), time.monotonic()
            if plan.model.token_by_token:
                plan = dataclasses.replace(plan, answers=answers // _SLOW_SHARE)
            print(plan, flush=True)
            counts = play(plan, nursery, without)
            print(f"  {_told(counts)}, in {time.monotonic() - started:.0f} s", flush=True)
            total += counts
    print(f"In all: {_told(total)}")
    if any(total[kind] for kind in FAULTS):
        sys.exit("FAILED. A seed repeats a round's chats and faults, though not their timing: STORM='--seed N'")


def _told(counts):
    names = [*(name for name in counts if name not in FAULTS), *FAULTS]
    return ", ".join(f"{counts[name]} {name}" for name in names)


main()
