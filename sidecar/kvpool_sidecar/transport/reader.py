"""READ through one NIXL instance of the agent, which has one connection to each peer. Runs in the agent's process.

Invariant: a READ is reported as ended only when nothing more can be written for it.
"""

import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from nixl_cu12 import _bindings as nixl

from kvpool_sidecar.transport.base import Spans

_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.0001
_STALLED_POLL_SECONDS = 0.001
_FORGET_PEER_SECONDS = 60.0


class Order(NamedTuple):
    peer: str
    metadata: bytes
    spans: Spans
    on_end: Callable[[str | None], None]  # given the error, if there was one


class _Transfer(NamedTuple):
    order: Order
    started: float


class Reader:
    """Any thread may add to `orders`, and one calls `run`. `base` is the pool's address."""

    def __init__(self, instance: Any, base: int) -> None:
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._nixl, self._base = instance, base
        self._transfers: dict[int, _Transfer] = {}  # by handle, the oldest first
        self._peers_last_used: dict[str, float] = {}

    def run(self) -> None:
        next_upkeep = 0.0
        while True:
            with suppress(queue.Empty):
                self._start(self.orders.get(timeout=self._pause()))
            for handle in list(self._transfers):
                self._step(handle, self._nixl.getXferStatus)
            if time.monotonic() >= next_upkeep:
                next_upkeep = time.monotonic() + _IDLE_SECONDS
                self._forget_idle_peers()
                self._nixl.getNotifs({}, [])  # there are none, but UCX then sees to its connections

    def _pause(self) -> float:
        if not self._transfers:
            return _IDLE_SECONDS
        youngest = time.monotonic() - next(reversed(self._transfers.values())).started
        return min(_STALLED_POLL_SECONDS, max(_POLL_SECONDS, youngest / 50))

    def _start(self, order: Order) -> None:
        offsets, addresses, lengths = order.spans
        try:
            if order.peer not in self._peers_last_used:
                self._nixl.loadRemoteMD(order.metadata)
            self._peers_last_used[order.peer] = time.monotonic()
            here, there = _descriptors(offsets + self._base, lengths), _descriptors(addresses, lengths)
            handle = self._nixl.createXferReq(nixl.NIXL_READ, here, there, order.peer, b"", [])
        except Exception as error:  # NIXL's errors have no common base. Nothing has been sent yet.
            self._forget(order.peer)
            order.on_end(f"{type(error).__name__}: {error}")
            return
        self._transfers[handle] = _Transfer(order, time.monotonic())
        self._step(handle, self._nixl.postXferReq, b"")

    def _step(self, handle: int, advance: Any, *arguments: object) -> None:
        # Only a lost connection is known to end the writing. Any other error ends the process, which is proof.
        try:
            if advance(handle, *arguments) == nixl.NIXL_IN_PROG:
                return
            error = None
        except (nixl.nixlRemoteDisconnectError, nixl.nixlNotFoundError) as lost:
            error = f"the connection was lost ({lost})"
        order = self._transfers.pop(handle).order
        self._nixl.releaseXferReq(handle)
        if error:
            self._forget(order.peer)
        order.on_end(error)

    def _forget_idle_peers(self) -> None:
        for peer, used in list(self._peers_last_used.items()):
            if time.monotonic() - used > _FORGET_PEER_SECONDS:
                self._forget(peer)

    def _forget(self, peer: str) -> None:
        # A READ from a forgotten peer reports an error although its data may still land.
        if all(transfer.order.peer != peer for transfer in self._transfers.values()):
            self._peers_last_used.pop(peer, None)
            with suppress(nixl.nixlNotFoundError):
                self._nixl.invalidateRemoteMD(peer)


def _descriptors(addresses: np.ndarray[Any, Any], lengths: np.ndarray[Any, Any]) -> object:
    return nixl.nixlXferDList(nixl.DRAM_SEG, np.stack([addresses, lengths, np.zeros_like(lengths)], axis=1))
