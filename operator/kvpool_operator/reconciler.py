"""Keep one pool's objects in place and its status current.

Watches only say what to read again; all facts come from fresh reads. Everything is also read again once a minute, so
an event that a broken watch lost is made up for.
"""

import asyncio
import logging
import secrets
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import aiohttp
import msgspec

from kvpool_common.address import Address
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Image, KVPool, Pod
from kvpool_operator.resources.metaserver import is_ours, metaserver_deployment, metaserver_service, token_secret
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.metaserver_client import MetaserverStatus, fetch_status
from kvpool_operator.status.pool_status import FIGURES, HitRate, status_of
from kvpool_operator.status.sharing import SharingMonitor

PASS_SECONDS = 3
RESYNC_SECONDS = 60
FIGURES_SECONDS = 10  # a busy pool's figures change all the time, and each write goes to etcd
RETRY_SECONDS = 10

log = logging.getLogger(__name__)
Announce = Callable[[KVPool, str, Reason, str], None]  # posts an Event: its pool, type, reason and message


class _Part(Enum):
    POOL = auto()
    OBJECTS = auto()
    PODS = auto()


class Reconciler:
    def __init__(
        self, pool: KVPool, api: KubeApi, session: aiohttp.ClientSession, image: Image, announce: Announce
    ) -> None:
        self._pool, self._api, self._session, self._image, self._announce = pool, api, session, image, announce
        self._stale: set[_Part] = set()
        self._woken = asyncio.Event()
        self._resync_at = self._figures_at = 0.0
        self._retry_seconds = RETRY_SECONDS
        self._pods: list[Pod] = []
        self._pods_version = 0
        self._metaserver: str | Condition = ""  # its address, or why there is none
        self._sharing, self._hit_rate = SharingMonitor(), HitRate()
        self._announced: set[tuple[str, Reason, str]] = set()

    def objects_changed(self) -> None:
        self._stale.add(_Part.OBJECTS)

    def pods_changed(self, version: int) -> None:
        self._stale.add(_Part.PODS)
        self._pods_version = max(self._pods_version, version)

    def saw(self, pool: KVPool) -> None:
        """Take note of a watch event, which is most often the echo of our own status."""
        if pool != self._pool:
            self._stale.add(_Part.POOL)
        if pool.metadata.generation != self._pool.metadata.generation:
            self._woken.set()

    async def run(self) -> None:
        """Ends when the pool is gone."""
        failure = ""
        while True:
            self._woken.clear()
            try:
                async with self._api.turn:
                    if not await self._refresh():
                        return
                await self._report()
                failure = ""
            except Exception as error:  # the next pass tries again, and no pool may stop another's
                self._resync_at = 0
                if failure != (failure := str(error)):
                    log.error("%s: %s", self._label, failure, exc_info=not isinstance(error, ApiError))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), PASS_SECONDS)

    @property
    def _label(self) -> str:
        return f"{self._pool.metadata.namespace}/{self._pool.metadata.name}"

    async def _refresh(self) -> bool:
        stale, self._stale = self._stale, set()
        if time.monotonic() >= self._resync_at:
            stale, self._resync_at = set(_Part), time.monotonic() + RESYNC_SECONDS
        # Before objects too: their deletion may be the first sign of the pool's.
        if stale & {_Part.POOL, _Part.OBJECTS}:
            pool = await self._api.pool(self._pool.metadata.namespace, self._pool.metadata.name)
            if pool is None or pool.metadata.deletion_timestamp or pool.metadata.uid != self._pool.metadata.uid:
                return False
            if pool.spec != self._pool.spec:
                stale.add(_Part.OBJECTS)
            self._pool = pool
        if _Part.OBJECTS in stale:
            self._metaserver = await self._apply()
            if isinstance(self._metaserver, Condition):  # no watch tells of a new token, or of a quota that was raised
                self._resync_at = min(self._resync_at, time.monotonic() + self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, RESYNC_SECONDS)
            else:
                self._retry_seconds = RETRY_SECONDS
        if _Part.PODS in stale:
            self._pods = await self._api.pods(self._pool, not_older_than=self._pods_version)
        return True

    async def _apply(self) -> str | Condition:
        pool = self._pool
        manifests = metaserver_service(pool), metaserver_deployment(pool, self._image)
        try:
            for manifest in manifests:
                if (existing := await self._api.existing(manifest)) and not is_ours(existing):
                    message = (
                        f"A {manifest['kind']} named {pool.metaserver_name} is not kvpool's. Rename it or the pool."
                    )
                    return Condition("False", Reason.APPLY_FAILED, message)
            no_token = await self._ensure_token()
            service, deployment = [await self._api.apply(manifest) for manifest in manifests]
        except ApiError as error:
            return _refused(error)
        if deployment["status"].get("readyReplicas"):
            return str(service["spec"]["clusterIP"])
        return no_token or _starting(pool)

    async def _ensure_token(self) -> Condition | None:
        """A refusal may mean nothing: a quota that is full refuses a Secret even if it is already there."""
        try:
            await self._api.create_if_absent(token_secret(self._pool, secrets.token_urlsafe(32)))
        except ApiError as error:
            return _refused(error)
        return None

    async def _report(self) -> None:
        ready, metaserver = await self._ask_metaserver()
        pool, now = self._pool, time.time()
        sharing = self._sharing.evaluate(pool, self._pods, metaserver.members if metaserver else None, now)
        hit_rate = self._hit_rate.observe(self._pods, metaserver.members if metaserver else [], now)
        conditions = {"Ready": ready, "Sharing": sharing.condition}
        status = status_of(pool, conditions, metaserver, hit_rate, now)
        changed = {name for name in status.keys() | pool.status.keys() if status.get(name) != pool.status.get(name)}
        if changed.difference(FIGURES) or (changed and time.monotonic() >= self._figures_at):
            await self._api.set_status(pool, status)
            self._pool = msgspec.structs.replace(pool, status=status)
            self._figures_at = time.monotonic() + FIGURES_SECONDS

        news = {("Warning", reason, message) for reason, message in sharing.warnings.items()}
        news |= {("Normal", each.reason, each.message) for each in conditions.values() if each.status == "True"}
        if ready.reason in (Reason.APPLY_FAILED, Reason.METASERVER_UNREACHABLE):
            news.add(("Warning", ready.reason, ready.message))
        for kind, reason, message in sorted(news - self._announced):
            log.info("%s: %s: %s", self._label, reason, message)
            self._announce(pool, kind, reason, message)
        self._announced = news

    async def _ask_metaserver(self) -> tuple[Condition, MetaserverStatus | None]:
        if isinstance(self._metaserver, Condition):
            return self._metaserver, None
        # Asked twice, since a Service loses a connection or so when the pod behind it changes.
        for pause in (0, PASS_SECONDS):
            await asyncio.sleep(pause)
            if metaserver := await fetch_status(self._session, Address(self._metaserver, names.METASERVER_ADMIN_PORT)):
                return Condition("True", Reason.SERVING, "The metaserver serves."), metaserver
        message = (
            f"The operator gets no answer from Service {self._pool.metaserver_name}. If that lasts, allow TCP port "
            f"{names.METASERVER_ADMIN_PORT} from the operator's pod in your NetworkPolicies."
        )
        return Condition("False", Reason.METASERVER_UNREACHABLE, message), None


def _refused(error: ApiError) -> Condition:
    if error.status is None:  # no answer at all, which is not the pool's fault
        raise error
    message = f"The metaserver's objects were refused: {textwrap.shorten(str(error), 600)}."
    return Condition("False", Reason.APPLY_FAILED, f"{message} Check spec.metaserver and the namespace's quota.")


def _starting(pool: KVPool) -> Condition:
    name = pool.metadata.name
    message = (
        "The metaserver's pod is not ready. If that lasts, see: "
        f"kubectl describe replicasets,pods -l {names.NAME_LABEL}={names.METASERVER},{names.INSTANCE_LABEL}={name}"
    )
    return Condition("False", Reason.METASERVER_STARTING, message)
