"""The metaserver under a whole fleet: how many busy pods it carries, and how soon a thousand are back after a fault."""

import asyncio
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

from bench.busy_pods import BusyPods
from bench.herd import HerdMember
from bench.results import OURS, Check, Row, interleave, require
from bench.scale import Scale
from bench.usage import peak_bytes
from harness.released import RELEASE, released_packages
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import DaemonProcess
from kvpool_common.descriptors import raise_descriptor_limit
from kvpool_operator.status.metaserver_memory import bytes_needed

RELEASED = f"commit {RELEASE}"

_ESTIMATE = "the operator's estimate"
_HALF_A_CORE = 0.5
_FIRST_GUESS = 50  # pods
_WARM_UPS = 3
_PATIENCE_SECONDS = 120


class _Capacity:
    """A call costs less in a larger batch. So each run has the load that the last one found half a core good for."""

    def __init__(self, pods: BusyPods, seconds: float) -> None:
        self.query_ms: list[float] = []
        self._pods, self._seconds, self._carried = pods, seconds, float(_FIRST_GUESS)

    def measure(self) -> float:
        self._carried *= _HALF_A_CORE / self._pods.cores_for(self._carried, seconds=self._seconds)
        self.query_ms.append(1000 * float(np.median(self._pods.query_seconds)))
        return self._carried


def measure_capacity(scale: Scale) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleets = {name: stack.enter_context(Fleet()) for name in (OURS, RELEASED)}
        metaservers, absent = {OURS: fleets[OURS].metaserver()}, {}
        try:
            with mock.patch.dict(os.environ, PYTHONPATH=released_packages(folder)):
                metaservers[RELEASED] = fleets[RELEASED].metaserver()
        except (subprocess.CalledProcessError, FileNotFoundError):
            absent[RELEASED] = "needs git and its history"
        capacities = {}
        for name, metaserver in metaservers.items():
            fleets[name].wait_ready()
            pods = stack.enter_context(BusyPods(metaserver, members=scale.busy_members))
            capacities[name] = _Capacity(pods, scale.busy_seconds)
        rounds = interleave({name: each.measure for name, each in capacities.items()}, _WARM_UPS + scale.rounds)
    carried = {name: samples[-scale.rounds :] for name, samples in rounds.items()}
    checks = [] if absent else [Check(RELEASED, at_least=3)]
    yield Row("Metaserver, busy pods carried by half a core", "pods", carried, checks, absent)
    waits = {name: each.query_ms[-scale.rounds :] for name, each in capacities.items()}
    yield Row("The same, a query's median wait at that load", "ms", waits, [], absent)


def measure_recovery(scale: Scale) -> Iterator[Row]:
    raise_descriptor_limit()
    with Fleet() as fleet:
        metaserver = fleet.metaserver()
        fleet.wait_ready()
        seconds = asyncio.run(_recoveries(metaserver, scale))
        peak = peak_bytes(metaserver.pid)
    members, blocks = scale.fleet
    for fault, samples in seconds.items():
        title = f"Metaserver, {members:,} members of {blocks:,} blocks all back after {fault}"
        yield Row(title, "s", {OURS: samples}, [Check(at_most=30)])
    sizes = {OURS: [peak / 1e6], _ESTIMATE: [bytes_needed(members=members, blocks=members * blocks) / 1e6]}
    yield Row("The same, the metaserver's memory at its peak", "MB", sizes, [Check(_ESTIMATE, at_most=1)])


async def _recoveries(metaserver: DaemonProcess, scale: Scale) -> dict[str, list[float]]:
    members, blocks = scale.fleet
    herd = [HerdMember(metaserver.listen, number, blocks=blocks) for number in range(members)]
    running = [asyncio.create_task(member.run()) for member in herd]
    seconds = defaultdict(list)
    await _seconds_until_back(metaserver, herd, blocks)
    for _ in range(scale.recoveries):
        metaserver.kill()
        metaserver.start()
        seconds["a restart"].append(await _seconds_until_back(metaserver, herd, blocks))
        for pause in scale.pauses:
            os.kill(metaserver.pid, signal.SIGSTOP)
            await asyncio.sleep(pause)
            os.kill(metaserver.pid, signal.SIGCONT)
            seconds[f"a pause of {pause:g} s"].append(await _seconds_until_back(metaserver, herd, blocks))
    for task in running:
        task.cancel()
    return seconds


async def _seconds_until_back(metaserver: DaemonProcess, herd: list[HerdMember], blocks: int) -> float:
    """Until each has had a new query answered, all are visible, and the directory has their records and no others."""

    def is_whole() -> bool:
        found = metaserver.get("/v1/redundancy")
        counts = found["blocks"], found["ownerRecords"], len(metaserver.get("/v1/members"))
        return counts == (len(herd) * blocks, len(herd) * blocks, len(herd))

    start = time.monotonic()
    while not (all(member.served_since > start for member in herd) and await asyncio.to_thread(is_whole)):
        require(time.monotonic() - start < _PATIENCE_SECONDS, "The members did not all come back.")
        await asyncio.sleep(0.1)
    return time.monotonic() - start
