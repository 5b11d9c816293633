"""Which of a prompt's 512 blocks exist: what a scheduler waits for."""

import functools
from collections.abc import Iterator

from bench.arena import LMCACHE, PEERS, Arena, once_it_works
from bench.results import OURS, Row, interleave, require
from bench.scale import KEYS_PER_CALL, KIB, Scale
from bench.stores.base import Chain
from bench.worker import Worker

_BLOCK_BYTES = 8 * KIB  # the least that LMCache's layout allows; no bytes move
_ELSEWHERE = "elsewhere"


def measure(scale: Scale) -> Iterator[Row]:
    call_bytes = KEYS_PER_CALL * _BLOCK_BYTES
    chains = [Chain(prompt, KEYS_PER_CALL) for prompt in range(1, scale.calls_per_round + 1)]
    pool_bytes = 2 * call_bytes * max(8, len(chains))
    with Arena(scale, block_bytes=_BLOCK_BYTES, call_bytes=call_bytes, pool_bytes=pool_bytes) as arena:
        peers = {name: nodes.source for name, nodes in arena.peers(remote=False).items()}
        holder, other = arena.kvpool(remote=True)
        arena.wait_ready()
        pool_blocks = pool_bytes // _BLOCK_BYTES
        holder.call("churn", scale.turnovers * pool_blocks // 4, pool_blocks, 0)
        for name, worker in ({OURS: holder} | peers).items():
            require(worker.call("save", chains), f"{name} dropped blocks.")
            worker.call("settle")
            require(worker.call("count", Chain(0, KEYS_PER_CALL)) == 0, f"{name} found blocks that nobody saved.")
        once_it_works(lambda: other.call("lookup", chains), "A lookup at the metaserver")
        askers = {OURS: holder, _ELSEWHERE: other} | peers
        trials = {name: functools.partial(_microseconds, worker, chains) for name, worker in askers.items()}
        samples = interleave(trials, scale.rounds)
    elsewhere = {OURS: samples.pop(_ELSEWHERE)} | {name: samples[name] for name in peers if name != LMCACHE}
    yield Row(f"Lookup of {KEYS_PER_CALL} local keys", "µs", samples, [], arena.absent).against_best(PEERS, at_most=0.2)
    absent = {LMCACHE: "its lookup also fetches"} | arena.absent
    yield Row("The same keys at a peer, asking the metaserver", "µs", elsewhere, [], absent).against_best(PEERS)


def _microseconds(worker: Worker, chains: list[Chain]) -> float:
    seconds = worker.call("lookup", chains)
    require(seconds, "A lookup missed blocks that were saved.")
    return float(seconds) * 1e6
