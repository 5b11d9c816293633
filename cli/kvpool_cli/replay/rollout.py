"""A rolling update in the middle of a workload: each node in turn gets a new, empty sidecar.

A replacement takes no time on the workload's clock. The new node has the old one's number, and so its requests.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from kvpool_cli.replay.driver import Outcome


class Replaceable(Protocol):
    def replace(self, node: int, *, surge: bool) -> int:
        """Return how many blocks the old node has handed over."""


class Rollout(NamedTuple):
    at_ms: int  # the first replacement
    every_ms: int
    surge: bool  # the new node joins before the old one leaves, and so can take its blocks

    def end_ms(self, nodes: int) -> int:
        return self.at_ms + (nodes - 1) * self.every_ms

    def replacements(self, cluster: Replaceable, nodes: int) -> list[tuple[int, Callable[[], int]]]:
        """Return them as `play` takes them."""
        return [
            (self.at_ms + node * self.every_ms, partial(cluster.replace, node, surge=self.surge))
            for node in range(nodes)
        ]


class RolloutOutcomes(NamedTuple):
    without_hand_over: Outcome
    with_hand_over: Outcome
