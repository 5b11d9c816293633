"""Sustained writes to a full disk, and loads from it, beside `fio` and LMCache's disk back end.

The kernel counts what each server moves to and from the device. That paces the saves, and shows that no load came from
memory or from the page cache.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from bench.contender import ContenderProcess
from bench.results import OURS, Check, Row, interleave, require
from bench.scale import BLOCK_SIZES, Scale
from bench.stores.base import Prefix
from bench.testbed import LMCACHE, Testbed
from bench.volume import Fio, disk_flags, scratch_folder
from kvpool_sidecar.disk.format import Geometry

FIO = "fio"

_POOLS_TO_A_DISK = 4
_BACKLOG_CALLS = 0.75  # that are unwritten when the next is saved. With that one, it is under a quarter of the pool.
_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 20


class DiskUser:
    """An engine on one contender. `stored_bytes` is what a block takes on the device. The turns return GB/s."""

    def __init__(self, name: str, testbed: Testbed, engine: ContenderProcess, pid: int, *, stored_bytes: int) -> None:
        self._name, self._engine, self._server = name, engine, psutil.Process(pid)
        self._call_bytes, self._length = testbed.call_bytes, testbed.call_bytes // testbed.block_bytes
        self._calls, self._stored_call_bytes = testbed.pool_bytes // testbed.call_bytes, self._length * stored_bytes
        self._saved = self._loaded = 0  # prompts
        engine.call("fill", [Prefix(0, self._length)])

    def fill(self) -> None:
        for _ in range(_POOLS_TO_A_DISK * self._calls):
            self._save()
            self._engine.call("settle")

    def write(self) -> float:
        """Save as much as the pool holds, as fast as the disk takes it, and wait until the last of it is written."""
        before, start = self._written_calls(), time.perf_counter()
        for done in range(self._calls):
            self._wait_until_written(before + done - _BACKLOG_CALLS)
            self._save()
        self._wait_until_written(before + self._calls)
        self._engine.call("settle")  # the kernel counts a write as it begins
        return self._calls * self._call_bytes / (time.perf_counter() - start) / 1e9

    def load(self) -> float:
        """Take the newest prompt that has left memory, and has not been loaded."""
        prefix = Prefix(self._saved - self._calls - self._loaded, self._length)
        self._loaded += 1
        before = self._server.io_counters().read_bytes
        seconds = self._engine.call("load", [prefix])
        require(seconds, f"{self._name} has lost blocks.")
        read = self._server.io_counters().read_bytes - before
        require(read >= self._call_bytes, f"{self._name}'s blocks did not come from the device.")
        self._engine.call("settle")
        return float(self._call_bytes / seconds / 1e9)

    def _save(self) -> None:
        self._saved += 1
        seconds = self._engine.call("restamp_and_save", Prefix(self._saved, self._length))
        require(seconds, f"{self._name} dropped blocks.")

    def _wait_until_written(self, calls: float) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._written_calls() < calls:
            require(time.monotonic() < deadline, f"{self._name} did not write every block.")
            time.sleep(_POLL_SECONDS)

    def _written_calls(self) -> float:
        return float(self._server.io_counters().write_bytes / self._stored_call_bytes)


def measure(scale: Scale) -> Iterator[Row]:
    size = _POOLS_TO_A_DISK * scale.pool_bytes
    for block_bytes in BLOCK_SIZES:
        with (
            scratch_folder(scale.disk_dir, needs=4 * size) as folder,  # three disks, and LMCache's evicts late
            Testbed(
                scale, block_bytes=block_bytes, call_bytes=scale.call_bytes, pool_bytes=scale.pool_bytes
            ) as testbed,
        ):
            yield from _compare(scale, testbed, folder, size)


def _compare(scale: Scale, testbed: Testbed, folder: Path, size: int) -> Iterator[Row]:
    fio, block_bytes = Fio(folder, size=size, turn_bytes=scale.pool_bytes), testbed.block_bytes
    lmcache = testbed.lmcache(disk=(folder / "lmcache", size)) if scale.peers else None
    ((sidecar, engine),) = testbed.kvpool_nodes([scale.pool_bytes], flags=disk_flags(folder, size))
    testbed.wait_ready()
    slot_bytes = Geometry(block_bytes, 0).slot_bytes
    users = {OURS: DiskUser(OURS, testbed, engine, sidecar.daemon_pid(), stored_bytes=slot_bytes)}
    if lmcache:
        pid = testbed.lmcache_server.pid
        users[LMCACHE] = DiskUser(LMCACHE, testbed, lmcache.source, pid, stored_bytes=block_bytes)
    for user in users.values():
        user.fill()
    writes = interleave({FIO: fio.write} | {name: user.write for name, user in users.items()}, scale.slow_rounds)
    loads = interleave({FIO: fio.read} | {name: user.load for name, user in users.items()}, scale.rounds)
    absent = {} if lmcache else {LMCACHE: testbed.absent[LMCACHE]}
    for title, samples in (("Sustained writes to the disk", writes), ("Load from the disk", loads)):
        row = Row(f"{title}, {BLOCK_SIZES[block_bytes]} blocks", "GB/s", samples, [Check(FIO, at_least=0.8)], absent)
        yield row.against_best([LMCACHE], at_least=1)
