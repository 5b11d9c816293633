"""A leaving sidecar's hand-over: its speed beside a peer load, and what it does to the receiver's own loads."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from bench.contender import ContenderFailed, ContenderProcess
from bench.results import OURS, Check, Row, require
from bench.scale import BLOCK_SIZES, KIB, Scale
from bench.stores.base import Prefix
from bench.testbed import Testbed, retry
from harness.pool_file import pool_file
from kvpool_cli.local.processes import SidecarProcess
from kvpool_sidecar.cache.slots import RETAINED

PEER_LOAD, NO_HAND_OVER = "peer load", "with no hand-over"

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 30
_prompts = itertools.count(1)


class Pod:
    """A sidecar and its engine. Each prompt is one call."""

    def __init__(self, testbed: Testbed, sidecar: SidecarProcess, engine: ContenderProcess) -> None:
        self._testbed, self.sidecar, self._engine = testbed, sidecar, engine

    def fill(self) -> list[Prefix]:
        """Save a pool's worth of new prompts."""
        calls = self._testbed.pool_bytes // self._testbed.call_bytes
        prompts = [Prefix(next(_prompts), self._testbed.call_bytes // self._testbed.block_bytes) for _ in range(calls)]
        for prompt in prompts:
            retry(functools.partial(self._engine.call, "save", [prompt]), "A save")
        self._engine.call("settle")
        return prompts

    def load(self, prompt: Prefix) -> float | None:
        """Return the seconds, or None after a miss. Every byte is checked."""
        seconds: float | None = self._engine.call("load", [prompt])
        return seconds

    def speed_of_loading(self, prompts: list[Prefix]) -> float | None:
        seconds = [each for each in map(self.load, prompts) if each]
        return self._testbed.pool_bytes / sum(seconds) / 1e9 if len(seconds) == len(prompts) else None

    def restart(self) -> None:
        require(self.sidecar.stop() == 0, "The leaving sidecar did not end by itself.")
        self.sidecar.start()
        self._testbed.fleet.wait_ready()


class Arrivals:
    """Counts a receiver's retained blocks in its pool's file, at no cost to its daemon. Fetched ones are spares."""

    def __init__(self, receiver: Pod) -> None:
        self._states = pool_file(receiver.sidecar)[0].states
        require(not self.count(), "The receiver has retained blocks before the hand-over.")

    def count(self) -> int:
        return int(np.count_nonzero(self._states == RETAINED))

    def wait_for(self, blocks: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.count() < blocks:
            if time.monotonic() > deadline:
                raise ContenderFailed(f"Only {self.count()} of {blocks} blocks were handed over.")
            time.sleep(_POLL_SECONDS)


def measure(scale: Scale) -> Iterator[Row]:
    for block_bytes, size in BLOCK_SIZES.items():
        ours, theirs = _rounds(scale, block_bytes, _hand_over_and_peer_load, pools=[1, 1])
        checks = [Check(PEER_LOAD, at_least=0.8)]
        yield Row(f"Hand-over of a pool, {size} blocks", "GB/s", {OURS: ours, PEER_LOAD: theirs}, checks)
    # The receiver has room for the hand-over and for its loads, so the source is offered nothing.
    ours, theirs = _rounds(scale, 64 * KIB, _loads_with_and_without, pools=[1, 2, 1])
    title = "Load from a peer while receiving a hand-over, 64 KiB blocks"
    yield Row(title, "GB/s", {OURS: ours, NO_HAND_OVER: theirs}, [Check(NO_HAND_OVER)])


def _rounds(
    scale: Scale, block_bytes: int, trial: Callable[..., tuple[float, float] | None], *, pools: list[int]
) -> tuple[list[float], list[float]]:
    """A trial gives two speeds, or None if it must be run again. `pools` has the pods' sizes: giver, receiver."""
    with Testbed(scale, block_bytes=block_bytes, call_bytes=scale.call_bytes, pool_bytes=scale.pool_bytes) as testbed:
        pods = [Pod(testbed, *node) for node in testbed.kvpool_nodes([each * scale.pool_bytes for each in pools])]
        testbed.wait_ready()

        def attempt() -> tuple[float, float] | None:
            if not pods[0].sidecar.started:
                pods[0].restart()
            pods[1].sidecar.post("/v1/reset")  # of the last round's retained blocks
            return trial(testbed, *pods)

        speeds = [retry(attempt, "A hand-over") for _ in range(scale.hand_overs)]
    return [ours for ours, _ in speeds], [theirs for _, theirs in speeds]


def _hand_over_and_peer_load(testbed: Testbed, giver: Pod, receiver: Pod) -> tuple[float, float] | None:
    """Both move a whole pool between the same two sidecars, into a full pool."""
    receiver.speed_of_loading(giver.fill())  # fills the receiver with spares, and opens the connection
    if (peer_load := receiver.speed_of_loading(giver.fill())) is None:
        return None
    prompts, arrivals = giver.fill(), Arrivals(receiver)

    signalled = time.perf_counter()
    giver.sidecar.terminate()
    arrivals.wait_for(testbed.pool_bytes // testbed.block_bytes)
    seconds = time.perf_counter() - signalled

    giver.sidecar.stop()
    require(receiver.speed_of_loading(prompts), "Blocks that were handed over are missing.")
    return testbed.pool_bytes / seconds / 1e9, peer_load


def _loads_with_and_without(testbed: Testbed, giver: Pod, receiver: Pod, source: Pod) -> tuple[float, float] | None:
    """A load counts only if it began after the first block had arrived, and ended before the last."""
    receiver.speed_of_loading(source.fill())
    if (alone := receiver.speed_of_loading(source.fill())) is None:
        return None
    giver.fill()
    prompts, arrivals, seconds = source.fill(), Arrivals(receiver), []

    giver.sidecar.terminate()
    arrivals.wait_for(1)
    for prompt in prompts:
        took = receiver.load(prompt)
        if arrivals.count() == testbed.pool_bytes // testbed.block_bytes:
            break
        require(took, "A load missed during a hand-over.")
        seconds.append(took or 0.0)

    arrivals.wait_for(testbed.pool_bytes // testbed.block_bytes)
    return (testbed.call_bytes * len(seconds) / sum(seconds) / 1e9, alone) if seconds else None
