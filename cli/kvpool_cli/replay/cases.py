"""A study: one workload on one topology, under each of several policies and sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from kvpool_cli.replay.belady import BeladyCache
from kvpool_cli.replay.driver import Cluster, Outcome, play
from kvpool_cli.replay.simulated import SimulatedCluster
from kvpool_cli.replay.topology import Route, Routing, Topology, route
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role


class Bound(StrEnum):
    """One cache with the memory of all nodes. Only a simulation can have that."""

    GLOBAL_LRU = "global-lru"
    BELADY = "belady"


class Case(NamedTuple):
    tokens: int
    policy: str
    outcome: Outcome


@dataclass(frozen=True)
class Study:
    workload: Workload
    topology: Topology
    routing: Routing
    sizes: list[int]  # in tokens, over all nodes
    policies: list[str]

    @cached_property
    def routes(self) -> list[Route]:
        return route(self.workload, self.topology, self.routing)

    def slots(self, tokens: int, *, pooled: bool = False) -> int:
        """Return the blocks of one node, or of all. Slots that the workload could never fill are left out."""
        per_node = tokens // self.workload.block_tokens // self.topology.nodes
        return min(per_node * (self.topology.nodes if pooled else 1), self.workload.block_count)


def simulate_cases(study: Study, on_lookup: Callable[[], object]) -> Iterator[Case]:
    workload = study.workload
    for tokens in study.sizes:
        for policy in study.policies:
            cluster: Cluster
            if policy is Bound.BELADY:
                cluster = BeladyCache(workload, slots=study.slots(tokens, pooled=True))
            elif policy is Bound.GLOBAL_LRU:
                slots = study.slots(tokens, pooled=True)
                cluster = SimulatedCluster(workload, [Role.MIXED], slots=slots, policy="lru")
            else:
                cluster = SimulatedCluster(workload, study.topology.roles, slots=study.slots(tokens), policy=policy)
            routes = [Route(0, None)] * len(workload.requests) if isinstance(policy, Bound) else study.routes
            yield Case(tokens, policy, play(workload, routes, cluster, on_lookup))
