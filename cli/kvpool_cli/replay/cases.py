"""A study: one workload on one topology, under each of several policies and sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from kvpool_cli.replay.belady import BeladyCache
from kvpool_cli.replay.driver import Cluster, Outcome, play
from kvpool_cli.replay.rollout import Rollout, RolloutOutcomes
from kvpool_cli.replay.simulated import SimulatedCluster
from kvpool_cli.replay.topology import Route, Routing, Topology, route
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role


class Bound(StrEnum):
    """One cache with the memory and the disks of all nodes. Only a simulation can have that."""

    GLOBAL_LRU = "global-lru"
    BELADY = "belady"


class Case(NamedTuple):
    tokens: int
    policy: str
    outcome: Outcome  # with no rollout
    rollout: RolloutOutcomes | None = None
    disk_tokens: int = 0


@dataclass(frozen=True)
class Study:
    workload: Workload
    topology: Topology
    routing: Routing
    sizes: list[int]  # in tokens, over all nodes
    policies: list[str]
    rollout: Rollout | None = None
    disk_sizes: Sequence[int] = (0,)  # as `sizes`. Each is tried under each of those.

    @property
    def capacities(self) -> list[tuple[int, int]]:
        """Of memory and of disk, in the order in which they are run."""
        return [(tokens, disk_tokens) for disk_tokens in self.disk_sizes for tokens in self.sizes]

    @cached_property
    def routes(self) -> list[Route]:
        return route(self.workload, self.topology, self.routing)

    def runs(self, policy: str) -> int:
        """Return how often a case plays the workload. A bound has no sidecars that a rollout could replace."""
        return 1 + len(RolloutOutcomes._fields) if self.rollout and not isinstance(policy, Bound) else 1

    def slots(self, tokens: int, *, pooled: bool = False) -> int:
        """Return the blocks of one node, or of all. Slots that the workload could never fill are left out."""
        per_node = tokens // self.workload.block_tokens // self.topology.nodes
        return min(per_node * (self.topology.nodes if pooled else 1), self.workload.block_count)


def simulate_cases(study: Study, on_lookup: Callable[[], object]) -> Iterator[Case]:
    for tokens, disk_tokens in study.capacities:
        for policy in study.policies:
            if isinstance(policy, Bound):
                outcome = _simulate_bound(study, tokens + disk_tokens, policy, on_lookup)
                yield Case(tokens, policy, outcome, disk_tokens=disk_tokens)
            else:
                yield _simulate_policy(study, tokens, disk_tokens, policy, on_lookup)


def _simulate_bound(study: Study, tokens: int, bound: Bound, on_lookup: Callable[[], object]) -> Outcome:
    workload, slots = study.workload, study.slots(tokens, pooled=True)
    cluster: Cluster
    if bound is Bound.BELADY:
        cluster = BeladyCache(workload, slots=slots)
    else:
        cluster = SimulatedCluster(workload, [Role.MIXED], slots=slots, policy="lru")
    return play(workload, [Route(0, None)] * len(workload.requests), cluster, on_lookup)


def _simulate_policy(study: Study, tokens: int, disk_tokens: int, policy: str, on_lookup: Callable[[], object]) -> Case:
    def run(rollout: Rollout | None, *, hand_over: bool) -> Outcome:
        roles, slots, rows = study.topology.roles, study.slots(tokens), study.slots(disk_tokens)
        cluster = SimulatedCluster(
            study.workload, roles, slots=slots, policy=policy, hand_over=hand_over, disk_rows=rows
        )
        replacements = rollout.replacements(cluster, len(roles)) if rollout else []
        return play(study.workload, study.routes, cluster, on_lookup, replacements)

    outcome = run(None, hand_over=False)
    outcomes = study.rollout and RolloutOutcomes(
        run(study.rollout, hand_over=False), run(study.rollout, hand_over=True)
    )
    return Case(tokens, policy, outcome, outcomes, disk_tokens)
