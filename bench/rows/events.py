"""What router events cost an engine whose pool is large and busy."""

from collections.abc import Iterator

from bench.results import OURS, Check, Row, require
from bench.scale import Scale
from harness.engine.nursery import Nursery
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet

_BLOCK_BYTES = 16  # no bytes move


def measure(scale: Scale) -> Iterator[Row]:
    blocks = scale.announced_blocks
    with Nursery() as nursery, Fleet() as fleet:
        sidecar = fleet.sidecar(size=size_for(blocks, _BLOCK_BYTES))
        fleet.wait_ready()
        arguments = (sidecar.socket, f"ipc://{fleet.folder}/events", _BLOCK_BYTES, blocks)
        got = nursery.process().call("bench.inside_events:measure", *arguments, scale.rounds, scale.idle_seconds / 5)
    require(got["announced"] == blocks, f"{got['announced']} of the pool's {blocks} blocks were announced.")
    title = f"KV events, {blocks:,} blocks of 16 tokens"
    yield Row(f"{title}: CPU in a busy pod", "% of a core", {OURS: got["cpu"]}, [Check(at_most=2)])
    yield Row(f"{title}: from an eviction to its event", "ms", {OURS: got["lag"]}, [Check(at_most=1000)])
    yield Row(f"{title}: announcing all again", "s", {OURS: [got["again"]]})
    yield Row(f"{title}: engine's memory per block", "bytes", {OURS: [got["memory"] / blocks]})
