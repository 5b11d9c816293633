"""Keep a reconciler running for each pool while this replica leads.

Every replica follows the pools, so that it can take over without a new listing.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from kvpool_operator.kube.models import KVPool
from kvpool_operator.reconciler import Reconciler

_Key = tuple[str, str]  # namespace and name


class _Running(NamedTuple):
    reconciler: Reconciler
    task: asyncio.Task[None]


class Pools:
    def __init__(self, new_reconciler: Callable[[KVPool], Reconciler]) -> None:
        self._new_reconciler = new_reconciler
        self._known: dict[_Key, KVPool] = {}
        self._running: dict[_Key, _Running] = {}
        self._leading = False

    @property
    def failing(self) -> int:
        return sum(each.reconciler.is_failing and not each.task.done() for each in self._running.values())

    def reconciler(self, namespace: str, name: str) -> Reconciler | None:
        running = self._running.get((namespace, name))
        return running.reconciler if running else None

    def set_leading(self, leading: bool) -> None:
        self._leading = leading
        for key in self._known:
            self._restart(key)

    def changed(self, pool: KVPool) -> None:
        key, is_new = _key(pool), not self._knows(pool)
        self._known[key] = pool
        if is_new:
            self._restart(key)
        elif reconciler := self.reconciler(*key):
            reconciler.pool_changed(pool)

    def deleted(self, pool: KVPool) -> None:
        if self._knows(pool):  # kopf may tell of a new pool before the end of the old one of that name
            del self._known[_key(pool)]
            self._restart(_key(pool))

    def _knows(self, pool: KVPool) -> bool:
        known = self._known.get(_key(pool))
        return known is not None and known.metadata.uid == pool.metadata.uid

    def _restart(self, key: _Key) -> None:
        """End the pool's reconciler, and start another if there should be one."""
        if running := self._running.pop(key, None):
            running.task.cancel()
        if self._leading and key in self._known:
            reconciler = self._new_reconciler(self._known[key])
            self._running[key] = _Running(reconciler, asyncio.create_task(reconciler.run()))


def _key(pool: KVPool) -> _Key:
    return pool.metadata.namespace, pool.metadata.name
