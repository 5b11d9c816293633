"""Play a workload on a cluster, one step at a time, in the order of a virtual clock.

The driver takes the part of the router and the engines. It does no I/O of its own, so a live run and a simulated one
differ in the cluster alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np

from kvpool.engine.side_rule import saves_prompt
from kvpool.protocol.keys import Indices
from kvpool_cli.replay.topology import Route
from kvpool_cli.replay.workload import NO_BLOCKS, Workload, WorkloadRequest
from kvpool_metaserver.directory.directory import RedundancyCounts

SAMPLE_MS = 5_000
_PULL_MS = 50  # from the prefill node's save until the decode node has pulled the prompt
_REPORT_MS = 20  # until the directory has heard of a change, and the nodes have its hints
_TAIL = 0.2  # the last part of a run, when the pools have filled


class Counters(NamedTuple):
    """In blocks, over all nodes."""

    hits: int
    missed: int
    fetched: int
    evicted: int
    disk_hits: int = 0  # among the hits
    disk_written: int = 0


class Cluster(Protocol):
    """Nodes are numbered as in the topology, and blocks as in the workload."""

    def advance(self, now_ms: int) -> None:
        """Tell nodes that have no clock of their own the time, so that their blocks' ages compare."""

    def load(self, node: int, blocks: Indices) -> None:
        """Read the longest prefix that the node or its peers have."""

    def save(self, node: int, blocks: Indices) -> Indices:
        """Return the blocks that the node did not have yet."""

    def demote(self, node: int, blocks: Indices) -> None:
        """Tell a prefill node that a decode node has pulled these blocks, which it had newly saved."""

    def decode_share(self, node: int) -> float | None:
        """Return the share of the prompts that the decode side saves, or None if both sides save all."""

    def settle(self) -> None:
        """Deliver the reports and hints that are under way."""

    def redundancy(self) -> RedundancyCounts: ...

    def counters(self) -> Counters: ...


@dataclass(frozen=True)
class Outcome:
    counters: Counters
    final: RedundancyCounts
    samples: list[float]  # the average redundancy every SAMPLE_MS, from 0 to the last lookup; 0 while all is empty
    handed_over: int = 0  # blocks

    @property
    def hit_rate(self) -> float:
        return self.counters.hits / (self.counters.hits + self.counters.missed)

    @property
    def mean_redundancy(self) -> float:
        return self._mean(self.samples)

    @property
    def tail_redundancy(self) -> float:
        return self._mean(self.samples[int(len(self.samples) * (1 - _TAIL)) :])

    def _mean(self, samples: list[float]) -> float:
        return fmean([sample for sample in samples if sample] or [self.final.average])


class _Step(Enum):
    LOOKUP = auto()  # the prefill node loads what the pool has of the prompt
    SAVE = auto()  # it has computed the rest
    PULLED = auto()  # the decode node has the prompt
    REPLACE = auto()  # a node gets a new sidecar


def play(
    workload: Workload,
    routes: list[Route],
    cluster: Cluster,
    on_lookup: Callable[[], object] = lambda: None,
    replacements: Sequence[tuple[int, Callable[[], int]]] = (),
) -> Outcome:
    """Play each request on the nodes of its route, and call `on_lookup` once for each.

    A replacement is a time, and a call that replaces a node and returns how many blocks it handed over.
    """
    samples: list[float] = []
    newly_saved: dict[int, Indices] = {}
    settled_ms = handed_over = 0
    for now_ms, step, number in _schedule(workload, routes, [at_ms for at_ms, _ in replacements]):
        cluster.advance(now_ms)
        if now_ms >= settled_ms + _REPORT_MS:
            cluster.settle()
            settled_ms = now_ms
        samples_due = min(now_ms, workload.last_lookup_ms) // SAMPLE_MS + 1 - len(samples)
        if samples_due:
            samples += [cluster.redundancy().average] * samples_due
        if step is _Step.REPLACE:
            _, replace = replacements[number]
            handed_over += replace()
            continue
        request, (prefill, decode) = workload.requests[number], routes[number]
        if step is _Step.LOOKUP:
            cluster.load(prefill, request.prompt)
            on_lookup()
        elif decode is None:
            cluster.save(prefill, _whole(request))
        elif step is _Step.SAVE:
            if saves_prompt(decode_side=False, draw=_draw(request), decode_share=cluster.decode_share(prefill)):
                newly_saved[number] = cluster.save(prefill, request.prompt)
        else:
            sent = newly_saved.pop(number, NO_BLOCKS)
            if len(sent):
                cluster.demote(prefill, sent)
            _save_on_decode(cluster, decode, request)
    cluster.settle()
    return Outcome(cluster.counters(), cluster.redundancy(), samples, handed_over)


def _schedule(workload: Workload, routes: list[Route], replacements_ms: list[int]) -> list[tuple[int, _Step, int]]:
    """At equal times, replacements come first, and then lookups."""
    numbered = list(enumerate(workload.requests))
    steps = [(at_ms, _Step.REPLACE, n) for n, at_ms in enumerate(replacements_ms)]
    steps += [(request.lookup_ms, _Step.LOOKUP, n) for n, request in numbered]
    steps += [(request.save_ms, _Step.SAVE, n) for n, request in numbered]
    steps += [(request.save_ms + _PULL_MS, _Step.PULLED, n) for n, request in numbered if routes[n].decode is not None]
    return sorted(steps, key=lambda step: step[0])


def _save_on_decode(cluster: Cluster, node: int, request: WorkloadRequest) -> None:
    if saves_prompt(decode_side=True, draw=_draw(request), decode_share=cluster.decode_share(node)):
        cluster.save(node, _whole(request))
    elif len(request.answer):
        cluster.save(node, request.answer)


def _whole(request: WorkloadRequest) -> Indices:
    return np.concatenate([request.prompt, request.answer])


def _draw(request: WorkloadRequest) -> int:
    """Stands in for the engine's hash of the prompt's last block: splitmix64 of its number."""
    mixed = (int(request.prompt[-1]) + 0x9E3779B97F4A7C15) % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed ^ mixed >> 31
