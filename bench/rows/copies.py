"""Save and load on one node, and load from another, in pools that are full and shuffled."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bench.results import OURS, Check, Row, in_turns, require
from bench.scale import BLOCK_SIZES, KIB, MIB, Scale
from bench.stores.base import Prefix
from bench.testbed import CONNECTOR, MEMCPY, PEERS, SOCKET, Nodes, Testbed, retry

Samples = dict[str, list[float]]

PYTHON_CLIENT = "Python client"

_prompts = itertools.count(1)


class CopyCase(NamedTuple):
    blocks_per_call: int | None  # None: as many as make a whole call
    of_limit: float | None  # the target, as a multiple of the hardware's speed
    of_peer: float  # and of the best peer's


_LOCAL_CASES = {2 * MIB: [CopyCase(None, None, 1)], 64 * KIB: [CopyCase(None, None, 1), CopyCase(32, None, 1)]}
_REMOTE_CASES = {2 * MIB: CopyCase(None, 0.9, 1.15), 64 * KIB: CopyCase(None, 0.9, 1.6)}


def measure_local(scale: Scale) -> Iterator[Row]:
    for block_bytes, cases in _LOCAL_CASES.items():
        with Testbed(
            scale, block_bytes=block_bytes, call_bytes=scale.call_bytes, pool_bytes=scale.pool_bytes
        ) as testbed:
            contenders = _start(testbed, scale, MEMCPY, remote=False)
            for case in cases:
                what = f"{BLOCK_SIZES[block_bytes]} blocks" + (
                    f", {case.blocks_per_call} a call" if case.blocks_per_call else ""
                )
                comparison = CopyComparison(testbed, contenders, case)
                comparison.run(scale.rounds)
                yield from comparison.rows(f"Local save, {what}", comparison.saves, MEMCPY)
                yield from comparison.rows(f"Local load, {what}", comparison.loads, MEMCPY)
            require(testbed.fleet.sidecars[0].get("/v1/classes")["freeBlocks"] == 0, "kvpool's pool was not full.")


def measure_remote(scale: Scale) -> Iterator[Row]:
    for block_bytes, size in BLOCK_SIZES.items():
        with Testbed(
            scale, block_bytes=block_bytes, call_bytes=scale.call_bytes, pool_bytes=scale.pool_bytes
        ) as testbed:
            contenders = _start(testbed, scale, SOCKET, remote=True)
            comparison = CopyComparison(testbed, contenders, _REMOTE_CASES[block_bytes])
            comparison.run(scale.rounds)
            fetched = testbed.fleet.sidecars[1].get("/v1/stats")["fetchedBytes"]
            require(fetched >= 2 * scale.rounds * scale.call_bytes, "kvpool's blocks did not come from its peer.")
            yield from comparison.rows(f"Load from a peer over TCP, {size} blocks", comparison.loads, SOCKET)


def _start(testbed: Testbed, scale: Scale, limit: str, *, remote: bool) -> dict[str, Nodes]:
    peers = testbed.peers(remote=remote)
    contenders = {OURS: testbed.kvpool(remote=remote), CONNECTOR: testbed.connector()}
    contenders |= {limit: testbed.limit(remote=remote)} | peers
    testbed.wait_ready()
    # The peers' pools are only filled, which spares them the shuffling.
    pool_blocks = testbed.pool_bytes // testbed.block_bytes
    churning = dict.fromkeys(contenders[OURS], scale.turnovers) | {nodes.source: 1 for nodes in peers.values()}
    for seed, (process, turnovers) in enumerate(churning.items()):
        process.begin("churn", turnovers * pool_blocks, pool_blocks, seed)
    for process in churning:
        process.end()
    return contenders


class CopyComparison:
    """Each contender's GB/s, saving and loading."""

    def __init__(self, testbed: Testbed, contenders: dict[str, Nodes], case: CopyCase) -> None:
        self._testbed, self._contenders, self._case = testbed, contenders, case
        self._retries: Counter[str] = Counter()
        self.saves: Samples = defaultdict(list)
        self.loads: Samples = defaultdict(list)

    def run(self, rounds: int) -> None:
        for name in [*self._contenders] * 2:  # opens connections, and faults pages in
            self._turn(name)
        self._retries.clear()
        for turn in range(rounds):
            for name in in_turns(list(self._contenders), turn):
                for samples, seconds in zip((self.saves, self.loads), self._turn(name), strict=True):
                    samples[name].append(self._testbed.call_bytes / seconds / 1e9)

    def rows(self, title: str, samples: Samples, limit: str) -> Iterator[Row]:
        others = {name: each for name, each in samples.items() if name not in (OURS, CONNECTOR)}
        for way, ours in (("vLLM's copies", CONNECTOR), (PYTHON_CLIENT, OURS)):
            checks = [Check(limit, at_least=self._case.of_limit)]
            retries = {name: self._retries[name] for name in others} | {OURS: self._retries[ours]}
            absent, retries = dict(self._testbed.absent), {name: count for name, count in retries.items() if count}
            row = Row(f"{title}, {way}", "GB/s", {OURS: samples[ours]} | others, checks, absent, retries)
            yield row.against_best(PEERS, at_least=self._case.of_peer)

    def _turn(self, name: str) -> tuple[float, float]:
        return retry(lambda: self._save_and_load(name), f"{name}'s save and load")

    def _save_and_load(self, name: str) -> tuple[float, float] | None:
        """A cache may refuse blocks while its eviction lags, or miss a deadline. It then gets another try."""
        blocks = self._testbed.call_bytes // self._testbed.block_bytes
        length = self._case.blocks_per_call or blocks
        prefixes = [Prefix(next(_prompts), length, at) for at in range(0, blocks, length)]
        source, reader = self._contenders[name]
        saving = source.call("save", prefixes)
        source.call("settle")
        loading = reader.call("load", prefixes) if saving else None
        if loading:
            return saving, loading
        self._retries[name] += 1
        return None
