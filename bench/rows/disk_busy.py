"""Saves and hits in memory while the disk writes at full speed, beside the same calls on a sidecar with no disk."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence

import psutil

from bench.results import OURS, Check, Row, interleave, require
from bench.scale import BLOCK_SIZES, KIB, MIB, Scale
from bench.stores.base import Prefix
from bench.testbed import Testbed
from bench.volume import disk_flags, scratch_folder

NO_DISK = "with no disk"

_BLOCKS_PER_CALL: dict[int, list[int | None]] = {2 * MIB: [None], 64 * KIB: [None, 32]}  # None: a whole call's
_POOLS_TO_A_DISK = 2


class Pod:
    """Each timed turn directly follows a large save, which gives a disk as much to write. The turns return GB/s."""

    def __init__(self, testbed: Testbed, flags: Sequence[str]) -> None:
        ((self.sidecar, self._engine),) = testbed.kvpool_nodes([testbed.pool_bytes], flags=flags)
        testbed.wait_ready()
        self._daemon, self._prompts = psutil.Process(self.sidecar.daemon_pid()), itertools.count(1)
        self._call_bytes, self._blocks = testbed.call_bytes, testbed.call_bytes // testbed.block_bytes
        self.write_rates: list[float] = []  # during each timed turn
        for _ in range((1 + _POOLS_TO_A_DISK) * testbed.pool_bytes // testbed.call_bytes):
            self._save_other()
            self._engine.call("settle")

    def save(self, length: int | None) -> float:
        prefixes = self._prefixes(length)
        self._engine.call("fill", prefixes)
        return self._turn("time_saves", prefixes)

    def hit(self, length: int | None) -> float:
        prefixes = self._prefixes(length)
        require(self._engine.call("save", prefixes), "The sidecar dropped blocks.")
        self._engine.call("clear", prefixes)
        self._engine.call("settle")
        speed = self._turn("time_loads", prefixes)
        self._engine.call("check", prefixes)
        return speed

    def _turn(self, calls: str, prefixes: list[Prefix]) -> float:
        self._save_other()
        before, start = self._daemon.io_counters().write_bytes, time.perf_counter()
        seconds = self._engine.call(calls, prefixes)
        written = self._daemon.io_counters().write_bytes - before
        self.write_rates.append(written / (time.perf_counter() - start) / 1e9)
        require(seconds, "The sidecar dropped or missed blocks.")
        self._engine.call("settle")
        return float(self._call_bytes / seconds / 1e9)

    def _save_other(self) -> None:
        require(self._engine.call("time_saves", self._prefixes(None)), "The sidecar dropped blocks.")

    def _prefixes(self, length: int | None) -> list[Prefix]:
        length = length or self._blocks
        return [Prefix(next(self._prompts), length, at) for at in range(0, self._blocks, length)]


def measure(scale: Scale) -> Iterator[Row]:
    size, write_rates = _POOLS_TO_A_DISK * scale.pool_bytes, []
    for block_bytes, lengths in _BLOCKS_PER_CALL.items():
        testbed = functools.partial(
            Testbed, scale, block_bytes=block_bytes, call_bytes=scale.call_bytes, pool_bytes=scale.pool_bytes
        )
        with scratch_folder(scale.disk_dir, needs=size) as folder, testbed() as first, testbed() as second:
            pods = {OURS: Pod(first, disk_flags(folder, size)), NO_DISK: Pod(second, [])}
            for length, (title, turn) in itertools.product(lengths, (("save", Pod.save), ("load", Pod.hit))):
                trials = {name: functools.partial(turn, pod, length) for name, pod in pods.items()}
                what = f"{BLOCK_SIZES[block_bytes]} blocks" + (f", {length} a call" if length else "")
                samples = interleave(trials, 2 * scale.rounds)
                yield Row(f"Local {title} while the disk writes, {what}", "GB/s", samples, [Check(NO_DISK, 0.95)])
            stats = pods[OURS].sidecar.get("/v1/stats")
            require(stats["diskWritten"] and not stats["diskHits"], "The disk did not write, or served the hits.")
            write_rates += pods[OURS].write_rates
    yield Row("The disk's writes during those calls", "GB/s", {OURS: write_rates})
