"""One sidecar: how it grows to millions of blocks, and what it costs when idle."""

import functools
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

import kvpool
from bench.results import OURS, Check, Row, require
from bench.rows.growth import growth_row, pause_row
from bench.scale import KEYS_PER_CALL, KIB, Scale
from bench.stores.base import Prefix
from bench.usage import CpuMeter, bytes_beside_pool, cpu_seconds, family
from kvpool.client import Client
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import SidecarProcess

_BLOCK_BYTES = 16  # so that the index is all there is to time. A block's bytes are its hash.


class Traffic:
    def __init__(self, sidecar: SidecarProcess, pool: Client, blocks: int, *, first_prompt: int) -> None:
        self.cpu, self.prefixes = CpuMeter(sidecar.daemon_pid()), blocks // KEYS_PER_CALL
        self._pool, self._next_prompt = pool, first_prompt
        self._random = random.Random(0)
        self._out = bytearray(KEYS_PER_CALL * _BLOCK_BYTES)

    def save(self) -> None:
        hashes = Prefix(self._next_prompt, KEYS_PER_CALL).hashes(_BLOCK_BYTES)
        self._next_prompt += 1
        with self.cpu.call():
            require(self._pool.save(hashes, b"".join(hashes)) == len(hashes), "The sidecar dropped blocks.")

    def load(self) -> None:
        """Read a prompt from the younger half of the pool, which no eviction has reached."""
        prompt = self._next_prompt - self._random.randint(1, self.prefixes // 2)
        hashes = Prefix(prompt, KEYS_PER_CALL).hashes(_BLOCK_BYTES)
        with self.cpu.call():
            loaded = self._pool.load(hashes, self._out)
        require(loaded == len(hashes) and self._out == b"".join(hashes), "A load missed, or gave wrong bytes.")

    def churn(self) -> None:
        """Fill the pool, and replace half of it with a hit for every save."""
        for _ in range(self.prefixes + 1):
            self.save()
        for _ in range(self.prefixes // 2):
            self.save()
            self.load()


def measure_growth(scale: Scale) -> Iterator[Row]:
    with Fleet() as fleet, ExitStack() as pools:
        fleet.metaserver()
        sidecars = [fleet.sidecar(size=size_for(blocks, _BLOCK_BYTES)) for blocks in scale.sidecar_blocks]
        fleet.wait_ready()
        both = []
        for sidecar, blocks in zip(sidecars, scale.sidecar_blocks, strict=True):
            pool = pools.enter_context(kvpool.connect(sidecar.socket, fingerprint="bench", block_bytes=_BLOCK_BYTES))
            both.append(Traffic(sidecar, pool, blocks, first_prompt=blocks << 20))
            both[-1].churn()
        for title, action in (("saved", Traffic.save), ("loaded", Traffic.load)):
            trials = [
                functools.partial(cpu_seconds, each.cpu, functools.partial(action, each), times=scale.calls_per_round)
                for each in both
            ]
            yield growth_row(f"Sidecar, CPU per key {title}", "blocks", scale.sidecar_blocks, trials, scale)
        yield pause_row("Sidecar", [each.cpu for each in both])
        small, large = (bytes_beside_pool(sidecar.pid) for sidecar in sidecars)
        per_block = (large - small) / (scale.sidecar_blocks[1] - scale.sidecar_blocks[0])
        yield Row("Sidecar, memory beside the pool per block", "bytes", {OURS: [per_block]}, [Check(at_most=50)])


def measure_idle(scale: Scale) -> Iterator[Row]:
    """The supervisor, the daemon and the NIXL agent, with a full pool, an engine attached and a metaserver joined."""
    block_bytes = 64 * KIB
    blocks = scale.call_bytes // block_bytes
    with Fleet() as fleet:
        fleet.metaserver()
        sidecar = fleet.sidecar(size=size_for(blocks, block_bytes))
        fleet.wait_ready()
        with kvpool.connect(sidecar.socket, fingerprint="bench", block_bytes=block_bytes) as pool:
            stored = pool.save(Prefix(0, blocks).hashes(), np.ones(scale.call_bytes, np.uint8).data)
            require(stored == blocks, "The sidecar dropped blocks.")
            time.sleep(scale.idle_seconds / 10)  # for the save's report
            meters = [CpuMeter(process.pid) for process in family(sidecar.pid)]
            before = sum(meter.seconds() for meter in meters)
            time.sleep(scale.idle_seconds)
            share = (sum(meter.seconds() for meter in meters) - before) / scale.idle_seconds
            memory = bytes_beside_pool(sidecar.pid)
    yield Row("Idle sidecar, CPU", "% of a core", {OURS: [share * 100]}, [Check(at_most=1)])
    yield Row("Idle sidecar, memory beside the pool", "MB", {OURS: [memory / 1e6]}, [Check(at_most=200)])
