"""The nodes of a run, and which of them each request goes to."""

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kvpool.protocol.keys import leading
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.roles import Role

_AFFINE_IMBALANCE = 16  # in requests, over the least used node


class Routing(StrEnum):
    ROUND_ROBIN = "round-robin"
    AFFINE = "affine"


class Route(NamedTuple):
    """The numbers of a request's nodes. A mixed replica decodes for itself, so there `decode` is None."""

    prefill: int
    decode: int | None


class Topology(NamedTuple):
    """How many nodes of each role. Prefill nodes are numbered first. With no decode nodes they are mixed replicas."""

    prefill: int
    decode: int = 0

    @classmethod
    def parse(cls, text: str) -> "Topology":
        shape = re.fullmatch(r"([1-9][0-9]{0,8})(?:p([1-9][0-9]{0,8})d|mixed)", "".join(text.lower().split()))
        if shape is None:
            raise ValueError(
                f"{text!r} is not a topology. Write prefill and decode nodes as 2P6D, or replicas as 4mixed."
            )
        topology = cls(int(shape[1]), int(shape[2] or 0))
        if topology.nodes > MAX_MEMBERS:
            raise ValueError(f"{topology} has {topology.nodes} nodes, and a pool has at most {MAX_MEMBERS}.")
        return topology

    def __str__(self) -> str:
        return f"{self.prefill}P{self.decode}D" if self.decode else f"{self.prefill}mixed"

    @property
    def nodes(self) -> int:
        return self.prefill + self.decode

    @property
    def roles(self) -> list[Role]:
        return [Role.PREFILL if self.decode else Role.MIXED] * self.prefill + [Role.DECODE] * self.decode


def route(workload: Workload, topology: Topology, routing: Routing) -> list[Route]:
    """Decode nodes always take turns."""
    turns = (number % topology.prefill for number in range(len(workload.requests)))
    prefill_nodes = _by_longest_prefix(workload, topology.prefill) if routing is Routing.AFFINE else turns
    return [
        Route(prefill, topology.prefill + number % topology.decode if topology.decode else None)
        for number, prefill in enumerate(prefill_nodes)
    ]


def _by_longest_prefix(workload: Workload, nodes: int) -> Iterator[int]:
    """Like a router that remembers what it sent where, and knows nothing of evictions."""
    sent = np.zeros((nodes, workload.block_count), bool)
    load = [0] * nodes
    for request in workload.requests:
        limit = min(load) + _AFFINE_IMBALANCE
        _, _, node = min((-leading(sent[n].take(request.prompt)), load[n], n) for n in range(nodes) if load[n] < limit)
        sent[node, request.prompt] = True
        load[node] += 1
        yield node
