"""Which of a prompt's 512 blocks exist: what a scheduler waits for."""

import functools
from collections.abc import Iterator

from bench.contender import ContenderProcess
from bench.results import OURS, Row, interleave, require
from bench.scale import KEYS_PER_CALL, KIB, Scale
from bench.stores.base import Prefix
from bench.testbed import LMCACHE, PEERS, Testbed, retry

_BLOCK_BYTES = 8 * KIB  # the least that LMCache's layout allows; no bytes move
_ELSEWHERE = "elsewhere"


def measure(scale: Scale) -> Iterator[Row]:
    call_bytes = KEYS_PER_CALL * _BLOCK_BYTES
    prefixes = [Prefix(prompt, KEYS_PER_CALL) for prompt in range(1, scale.calls_per_round + 1)]
    pool_bytes = 2 * call_bytes * max(8, len(prefixes))
    with Testbed(scale, block_bytes=_BLOCK_BYTES, call_bytes=call_bytes, pool_bytes=pool_bytes) as testbed:
        peers = {name: nodes.source for name, nodes in testbed.peers(remote=False).items()}
        holder, other = testbed.kvpool(remote=True)
        testbed.wait_ready()
        pool_blocks = pool_bytes // _BLOCK_BYTES
        holder.call("churn", scale.turnovers * pool_blocks // 4, pool_blocks, 0)
        for name, process in ({OURS: holder} | peers).items():
            require(process.call("save", prefixes), f"{name} dropped blocks.")
            process.call("settle")
            require(process.call("count", Prefix(0, KEYS_PER_CALL)) == 0, f"{name} found blocks that nobody saved.")
        retry(lambda: other.call("lookup", prefixes), "A lookup at the metaserver")
        askers = {OURS: holder, _ELSEWHERE: other} | peers
        trials = {name: functools.partial(_microseconds, process, prefixes) for name, process in askers.items()}
        samples = interleave(trials, scale.rounds)
    elsewhere = {OURS: samples.pop(_ELSEWHERE)} | {name: samples[name] for name in peers if name != LMCACHE}
    yield Row(f"Lookup of {KEYS_PER_CALL} local keys", "µs", samples, [], testbed.absent).against_best(
        PEERS, at_most=0.2
    )
    absent = {LMCACHE: "its lookup also fetches"} | testbed.absent
    yield Row("The same keys at a peer, asking the metaserver", "µs", elsewhere, [], absent).against_best(PEERS)


def _microseconds(process: ContenderProcess, prefixes: list[Prefix]) -> float:
    seconds = process.call("lookup", prefixes)
    require(seconds, "A lookup missed blocks that were saved.")
    return float(seconds) * 1e6
