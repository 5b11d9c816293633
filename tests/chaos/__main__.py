"""`make chaos`: random faults under load, in hand-overs and of disks, then recovery and memory in a large pool."""

import random
import signal
import sys

import click

from tests.chaos import disks
from tests.chaos.hand_overs import CASES, run_hand_overs
from tests.chaos.scale import check_memory, measure_recovery
from tests.chaos.storm import run_storm


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, default=random.randrange(10**6), show_default=False, help="Fixes the faults.")
@click.option("--faults", type=click.IntRange(0), default=1000)
@click.option("--hand-overs", type=click.IntRange(0), default=3 * len(CASES), help="Each gets one fault.")
@click.option("--disk-cases", type=click.IntRange(0), default=2 * len(disks.CASES), help="The first 7 are the faults.")
@click.option("--sidecars", type=click.IntRange(3, 200), default=4)
@click.option("--recovery-blocks", type=click.IntRange(0), default=10**6, help="0 leaves the measurement out.")
@click.option("--memory-blocks", type=click.IntRange(0), default=1 << 17, help="0 leaves the check out.")
def main(seed, faults, hand_overs, disk_cases, sidecars, recovery_blocks, memory_blocks):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemons are stopped
    try:
        if faults:
            run_storm(seed=seed, faults=faults, sidecars=sidecars)
        if hand_overs:
            run_hand_overs(seed=seed, count=hand_overs, sidecars=sidecars)
        if disk_cases:
            disks.run_disk_faults(seed=seed, count=disk_cases)
        if recovery_blocks:
            measure_recovery(recovery_blocks)
        if memory_blocks:
            check_memory(memory_blocks)
    except BaseException:
        counts = f"--faults {faults} --hand-overs {hand_overs} --disk-cases {disk_cases} --sidecars {sidecars}"
        again = f"make chaos CHAOS='--seed {seed} {counts}'"
        print(f"FAILED with seed {seed}. For the same faults, though not their exact timing: {again}", file=sys.stderr)
        raise


main()
