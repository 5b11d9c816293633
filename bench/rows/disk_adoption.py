"""A new sidecar adopts the millions of blocks that an earlier one has written, while its engine saves and loads."""

import itertools
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import kvpool
from bench.results import OURS, Check, Row, require
from bench.scale import KEYS_PER_CALL, Scale
from bench.stores.base import Prefix
from bench.stores.ours import FINGERPRINT, session_on
from bench.testbed import retry
from bench.usage import CpuMeter, bytes_beside_pool
from bench.volume import disk_flags, scratch_folder
from kvpool.client import Client
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import SidecarProcess
from kvpool_sidecar.disk.format import disk_size_for

_BLOCK_BYTES = 16  # so that each takes one page of the disk. A block's bytes are its hash.
_POOLS_TO_A_DISK = 20
_FEWEST_POOL_PROMPTS = 16
_PAUSE_SECONDS = 0.02  # after each save and hit
_STOP_SECONDS = 60
_PROMPTS_READ_BACK = 50


def measure(scale: Scale) -> Iterator[Row]:
    prompts = -(-scale.adopted_blocks // KEYS_PER_CALL)
    blocks, pool_prompts = prompts * KEYS_PER_CALL, max(prompts // _POOLS_TO_A_DISK, _FEWEST_POOL_PROMPTS)
    size = disk_size_for(2 * pool_prompts * KEYS_PER_CALL + blocks, _BLOCK_BYTES)  # so that it evicts nothing
    pool_size = size_for(pool_prompts * KEYS_PER_CALL, _BLOCK_BYTES)
    with scratch_folder(scale.disk_dir, needs=size) as folder:
        with Fleet() as fleet:
            _write(fleet.sidecar(*disk_flags(folder, size), size=pool_size), fleet, prompts, pool_prompts)
        with Fleet() as fleet:
            fleet.metaserver()
            sidecar = fleet.sidecar(*disk_flags(folder, size), size=pool_size)
            fleet.wait_ready()
            yield from _adopt(sidecar, prompts, f"{scale.adopted_blocks / 1e6:g} million")


def _write(sidecar: SidecarProcess, fleet: Fleet, prompts: int, pool_prompts: int) -> None:
    """What is still in memory at the end is written as the sidecar leaves."""
    fleet.wait_ready()
    with _connect(sidecar) as pool, closing(session_on(sidecar.socket, _BLOCK_BYTES)) as session:
        for prompt in range(prompts):
            _save(pool, prompt)
            if prompt % (pool_prompts // 4) == 0:
                session.sync_directory()
    require(sidecar.stop(_STOP_SECONDS) == 0, "The first sidecar did not end well.")


def _adopt(sidecar: SidecarProcess, prompts: int, count: str) -> Iterator[Row]:
    blocks, daemon = prompts * KEYS_PER_CALL, sidecar.daemon_pid()
    cpu, memory_before = CpuMeter(daemon), bytes_beside_pool(daemon)
    cpu_before, start, saves, hits = cpu.seconds(), time.monotonic(), [], []
    with _connect(sidecar) as pool, ThreadPoolExecutor(1) as waiting:
        adopted = waiting.submit(_wait_until_adopted, sidecar, blocks)
        for prompt in itertools.count(prompts):
            saves.append(_save(pool, prompt))
            hits.append(_load(pool, prompt))
            if wait([adopted], _PAUSE_SECONDS).done:
                break
        adopted.result()
        cpu_seconds, seconds = cpu.seconds() - cpu_before, time.monotonic() - start
        growth = bytes_beside_pool(daemon) - memory_before
        for prompt in random.Random(0).sample(range(prompts), _PROMPTS_READ_BACK):
            _load(pool, prompt)
    title = f"Adopting a disk of {count} blocks"
    yield Row(f"{title}: the daemon's CPU", "s", {OURS: [cpu_seconds], "elapsed": [seconds]}, [Check(at_most=10)])
    yield Row(f"{title}: the daemon's memory per block", "bytes", {OURS: [growth / blocks]}, [Check(at_most=50)])
    for call, taken in (("save", saves), ("hit", hits)):
        samples = {OURS: [max(taken) * 1e3], f"all {len(taken)}": [each * 1e3 for each in taken]}
        yield Row(f"{title}: the slowest {call} of {KEYS_PER_CALL} blocks meanwhile", "ms", samples)


def _wait_until_adopted(sidecar: SidecarProcess, blocks: int) -> None:
    """And until the directory lists them."""
    with closing(session_on(sidecar.socket, _BLOCK_BYTES)) as session:
        retry(lambda: sidecar.get("/v1/classes")["disk"]["blocks"] >= blocks or None, "Adopting every block")
        retry(lambda: session.sync_directory() or None, "Listing the blocks in the directory")


def _connect(sidecar: SidecarProcess) -> Client:
    return kvpool.connect(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=_BLOCK_BYTES)


def _save(pool: Client, prompt: int) -> float:
    hashes = Prefix(prompt, KEYS_PER_CALL).hashes(_BLOCK_BYTES)
    data, start = b"".join(hashes), time.perf_counter()
    require(pool.save(hashes, data) == len(hashes), "The sidecar dropped blocks.")
    return time.perf_counter() - start


def _load(pool: Client, prompt: int) -> float:
    hashes, out = Prefix(prompt, KEYS_PER_CALL).hashes(_BLOCK_BYTES), bytearray(KEYS_PER_CALL * _BLOCK_BYTES)
    start = time.perf_counter()
    loaded = pool.load(hashes, out)
    seconds = time.perf_counter() - start
    require(loaded == len(hashes) and out == b"".join(hashes), "A load missed, or gave wrong bytes.")
    return seconds
