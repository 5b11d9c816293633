"""What the sizing curve costs: the same calls on two pools, of which one notes no call and so samples nothing."""

import functools
import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import kvpool
from bench.results import OURS, Check, Row, interleave, require
from bench.scale import Scale
from bench.stores.base import Prefix
from bench.usage import CpuMeter
from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_sidecar.directory.use_log import GATHER_SECONDS

WITHOUT = "without the curve"

_BLOCK_BYTES = 16  # so that the daemons have as little else to do as can be. A block's bytes are its hash.
_RECENT_BLOCKS = 1 << 16  # of the prompts that may come again
_NOTE_NOTHING = "from kvpool_sidecar.directory.use_log import UseLog\nUseLog.note = lambda *_, **__: False\n"


class _Traffic(NamedTuple):
    blocks: int  # of each prompt
    repeats: float


_TRAFFIC = [_Traffic(32, 0.5), _Traffic(512, 0.5), _Traffic(512, 1)]


class _Pool:
    def __init__(self, stack: ExitStack, blocks: int) -> None:
        fleet = stack.enter_context(Fleet())
        self.metaserver, sidecar = fleet.metaserver(), fleet.sidecar(size=size_for(blocks, _BLOCK_BYTES))
        fleet.wait_ready()
        self._engine = stack.enter_context(kvpool.connect(sidecar.socket, fingerprint="f", block_bytes=_BLOCK_BYTES))
        self._meters = [CpuMeter(daemon.daemon_pid()) for daemon in (self.metaserver, sidecar)]

    def cpu_per_request(self, prompts: Iterator[Prefix], seconds: float) -> float:
        """In microseconds. A turn ends with a question, as from the operator, so that no work is left for later."""
        before, until, requests = self._cpu(), time.monotonic() + seconds, 0
        while time.monotonic() < until:
            hashes = next(prompts).hashes(_BLOCK_BYTES)
            right, out = b"".join(hashes), bytearray(len(hashes) * _BLOCK_BYTES)
            loaded = self._engine.load(hashes, out)
            require(out[: loaded * _BLOCK_BYTES] == right[: loaded * _BLOCK_BYTES], "A load gave wrong bytes.")
            self._engine.save(hashes, right)
            requests += 1
        time.sleep(min(seconds, GATHER_SECONDS))
        self.metaserver.get("/v1/sizing")
        return 1e6 * (self._cpu() - before) / requests

    def _cpu(self) -> float:
        return sum(meter.seconds() for meter in self._meters)


def _prompts(pool_blocks: int, traffic: _Traffic) -> Iterator[Prefix]:
    chance, new = random.Random(0), itertools.count(_TRAFFIC.index(traffic) << 32)
    recent = [next(new) for _ in range(min(_RECENT_BLOCKS, pool_blocks // 2) // traffic.blocks)]
    while True:
        place = chance.randrange(len(recent))
        if chance.random() >= traffic.repeats:
            recent[place] = next(new)
        yield Prefix(recent[place], traffic.blocks)


def measure(scale: Scale) -> Iterator[Row]:
    for blocks in scale.sizing_blocks:
        yield from _measure_pool(blocks, scale)


def _measure_pool(blocks: int, scale: Scale) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "sitecustomize.py").write_text(_NOTE_NOTHING)
        pools = {OURS: _Pool(stack, blocks)}
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            pools[WITHOUT] = _Pool(stack, blocks)
        for traffic in _TRAFFIC:
            trials = {
                name: functools.partial(pool.cpu_per_request, _prompts(blocks, traffic), scale.sizing_seconds)
                for name, pool in pools.items()
            }
            title = f"CPU for a request of {traffic.blocks} blocks, {traffic.repeats:.0%} hits"
            samples = interleave(trials, scale.rounds)
            yield Row(f"Sizing curve, pool of {blocks:,}: {title}", "µs", samples, [Check(WITHOUT, at_most=1.05)])
        eventually(lambda: pools[OURS].metaserver.get("/v1/sizing")["blocks"])
        require(not pools[WITHOUT].metaserver.get("/v1/sizing")["blocks"], "Both pools have sampled.")
