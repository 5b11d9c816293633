"""Loads with several owners about: two whose links add up, and one that is frozen."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil

from bench.contender import ContenderProcess
from bench.results import OURS, Check, Row, interleave, require
from bench.scale import KIB, MIB, Scale
from bench.stores.base import Prefix
from bench.stores.ours import FINGERPRINT, session_on
from bench.testbed import Testbed, retry
from harness.network import Network
from kvpool.protocol.keys import KeyMaker
from kvpool_cli.local.processes import SidecarProcess

ONE_OWNER, NONE_FROZEN = "one owner", "with none frozen"

_LINK = "1gbit"
_TWO_OWNERS = "Load from two owners, each behind a link of 1 Gbit/s"
_WAITING = 100
_LOADS, _BLOCKS_PER_LOAD, _BLOCK_BYTES = 4, 32, 64 * KIB
_QUEUEING_SECONDS = 0.3  # for the sidecar to take in the loads that will wait
_prompts = itertools.count(1)


def measure(scale: Scale) -> Iterator[Row]:
    with ThreadPoolExecutor(1) as thread:  # a network namespace belongs to a thread
        yield thread.submit(_two_owners, scale).result()
    yield _beside_a_frozen_owner(scale)


def _two_owners(scale: Scale) -> Row:
    try:
        network = Network()
    except PermissionError:
        return Row(_TWO_OWNERS, "GB/s", {}, absent={OURS: "not run: needs root"})
    with Testbed(scale, block_bytes=2 * MIB, call_bytes=scale.call_bytes, pool_bytes=2 * scale.call_bytes) as testbed:
        nodes = testbed.kvpool_nodes([testbed.pool_bytes] * 3, lambda daemon: network.start(daemon, _LINK))
        reader, *owners = (engine for _, engine in nodes)
        testbed.wait_ready()

        def speed(savers: list[ContenderProcess]) -> float:
            prefixes = _saved(savers, calls=1, blocks=scale.call_bytes // testbed.block_bytes)
            return scale.call_bytes / _load(reader, prefixes) / 1e9

        samples = interleave({OURS: lambda: speed(owners), ONE_OWNER: lambda: speed(owners[:1])}, scale.rounds)
    return Row(_TWO_OWNERS, "GB/s", samples, [Check(ONE_OWNER, at_least=1.8)])


def _beside_a_frozen_owner(scale: Scale) -> Row:
    call_bytes = _LOADS * _BLOCKS_PER_LOAD * _BLOCK_BYTES
    with Testbed(scale, block_bytes=_BLOCK_BYTES, call_bytes=call_bytes, pool_bytes=64 * MIB) as testbed:
        (sidecar, reader), (_, healthy), (sick, _) = testbed.kvpool_nodes([testbed.pool_bytes] * 3)
        testbed.wait_ready()

        def milliseconds(*, frozen: bool) -> float:
            prefixes = _saved([healthy], calls=_LOADS, blocks=_BLOCKS_PER_LOAD)
            with _loads_waiting(sidecar, sick, _WAITING if frozen else 0):
                return _load(reader, prefixes) / _LOADS * 1000

        trials = {OURS: lambda: milliseconds(frozen=True), NONE_FROZEN: lambda: milliseconds(frozen=False)}
        samples = interleave(trials, scale.rounds)
    title = f"Load of 2 MiB from a healthy peer while {_WAITING} wait for a frozen one"
    return Row(title, "ms", samples, [Check(NONE_FROZEN, at_most=2)])


@contextmanager
def _loads_waiting(reader: SidecarProcess, owner: SidecarProcess, count: int) -> Iterator[None]:
    """Only the owner's NIXL agent freezes, so the directory goes on naming it. It thaws before any load gives up."""
    maker = KeyMaker(FINGERPRINT, _BLOCK_BYTES)
    chains = [maker.derive_each(Prefix(next(_prompts), 4).hashes()) for _ in range(count)]
    saving, loading = (session_on(sidecar.socket, _BLOCK_BYTES) for sidecar in (owner, reader))
    with closing(saving), closing(loading):
        for keys in chains:
            grant = saving.reserve(keys)
            require(grant and saving.commit(grant), "The owner that was to freeze took no blocks.")
        retry(lambda: saving.sync_directory() or None, "Telling the directory")
        (agent,) = psutil.Process(owner.daemon_pid()).children()
        if count:
            agent.suspend()
        try:
            loads = [loading.fetch(keys) for keys in chains]
            time.sleep(_QUEUEING_SECONDS)
            yield
            require(not any(load.done() for load in loads), "A load from the frozen owner did not wait throughout.")
        finally:
            agent.resume()
        require(all(load.result() for load in loads), "A load that had waited for the frozen owner missed.")


def _saved(engines: list[ContenderProcess], *, calls: int, blocks: int) -> list[Prefix]:
    prefixes = [Prefix(next(_prompts), blocks, at=call * blocks) for call in range(calls)]
    for engine in engines:
        require(engine.call("save", prefixes), "An owner did not take every block.")
        engine.call("settle")
    return prefixes


def _load(engine: ContenderProcess, prefixes: list[Prefix]) -> float:
    seconds = engine.call("load", prefixes)
    require(seconds, "A load from a healthy owner missed.")
    return float(seconds)
