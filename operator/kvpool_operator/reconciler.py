"""Keep one pool's objects in place and its status current.

Each pool has a reconciler of its own, which makes a pass every few seconds. A pass reads again whatever is marked as
stale, applies the pool's objects if they are among that, asks the metaserver, and writes the status if it has changed.

Watches only say what to read again; all facts come from fresh reads. Everything is also read again once a minute, so
an event that a broken watch lost is made up for.

A reconciler may succeed another operator's. It carries on from the stored status, and writes only over the version of
the pool that it has read.
"""

import asyncio
import logging
import secrets
import textwrap
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus

from kvpool_common.address import Address
from kvpool_common.api.hand_over import HandOver
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import NO_RULES, Image, Json, KVPool, Pod
from kvpool_operator.resources.metaserver import is_ours, metaserver_deployment, metaserver_service, token_secret
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.events import KubeEvent, events_for
from kvpool_operator.status.hand_overs import LAST_EVENT_FIELD, events_to_post
from kvpool_operator.status.metaserver_client import MetaserverStatus
from kvpool_operator.status.metaserver_memory import memory_warning
from kvpool_operator.status.pool_status import FIGURES, HitRate, status_of
from kvpool_operator.status.sharing import SharingMonitor

PASS_SECONDS = 3
RESYNC_SECONDS = 60
FIGURES_SECONDS = 10  # a busy pool's figures change all the time, and each write goes to etcd
RETRY_SECONDS = 10

log = logging.getLogger(__name__)


class SystemClock:
    """Periods go by `monotonic`. Whatever is compared with the API server's timestamps goes by `time`."""

    monotonic = staticmethod(time.monotonic)
    time = staticmethod(time.time)
    sleep = staticmethod(asyncio.sleep)


class _Stale(Enum):
    POOL = auto()
    OBJECTS = auto()
    PODS = auto()


class Reconciler:
    def __init__(
        self,
        pool: KVPool,
        image: Image,
        *,
        api: KubeApi,
        fetch_status: Callable[[Address], Awaitable[MetaserverStatus | None]],
        clock: SystemClock,
    ) -> None:
        self._pool = pool
        self._image = image
        self._api = api
        self._fetch_status = fetch_status
        self._clock = clock

        self._stale: set[_Stale] = set()
        self._woken = asyncio.Event()
        self._resync_at = 0.0
        self._figures_at = 0.0
        self._retry_seconds = RETRY_SECONDS
        self._logged_failure: str | None = None

        self._rules = NO_RULES
        self._pods: list[Pod] = []
        self._pods_version = 0
        self._metaserver: Address | Condition = _starting(pool)  # where it serves, or why it does not
        self._sharing = SharingMonitor()
        self._hit_rate = HitRate(pool.status.get("hitRate"))
        self._posted: set[KubeEvent] | None = None  # until the first status
        self._hand_overs_at = 0.0

    @property
    def is_failing(self) -> bool:
        return self._logged_failure is not None

    def objects_changed(self) -> None:
        self._stale.add(_Stale.OBJECTS)

    def pods_changed(self, version: int) -> None:
        self._stale.add(_Stale.PODS)
        self._pods_version = max(self._pods_version, version)

    def pool_changed(self, pool: KVPool) -> None:
        """Take note of a watch event, which is most often the echo of our own status."""
        if pool != self._pool:
            self._stale.add(_Stale.POOL)
        if pool.metadata.generation != self._pool.metadata.generation:
            self._woken.set()

    async def run(self) -> None:
        """Reconcile until the pool is gone. A new spec does not wait for the next pass."""
        while await self.reconcile():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), PASS_SECONDS)

    async def reconcile(self) -> bool:
        """Make one pass, and return whether the pool is still there. A failure is logged, and never raised."""
        self._woken.clear()
        try:
            async with self._api.turn:
                if not await self._refresh():
                    return False
            await self._report()
            self._logged_failure = None
        except Exception as error:  # the next pass tries again, and no pool may stop another's
            self._resync_at = 0
            if str(error) != self._logged_failure:
                self._logged_failure = str(error)
                log.error("%s: %s", self._label, error, exc_info=not isinstance(error, ApiError))
        return True

    @property
    def _label(self) -> str:
        return f"{self._pool.metadata.namespace}/{self._pool.metadata.name}"

    async def _refresh(self) -> bool:
        """Read or apply again what is stale, and return whether the pool is still there."""
        stale = self._stale
        self._stale = set()
        if self._clock.monotonic() >= self._resync_at:
            stale = set(_Stale)
            self._resync_at = self._clock.monotonic() + RESYNC_SECONDS
        # Before objects too: their deletion may be the first sign of the pool's.
        if stale & {_Stale.POOL, _Stale.OBJECTS}:
            pool = await self._api.pool(self._pool.metadata.namespace, self._pool.metadata.name)
            if pool is None or pool.metadata.deletion_timestamp or pool.metadata.uid != self._pool.metadata.uid:
                return False
            if pool.spec != self._pool.spec:
                stale.add(_Stale.OBJECTS)
            self._pool = pool
        if _Stale.OBJECTS in stale:
            self._metaserver = await self._apply()
            if isinstance(self._metaserver, Condition):  # no watch tells of a new token, or of a quota that was raised
                self._resync_at = min(self._resync_at, self._clock.monotonic() + self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, RESYNC_SECONDS)
            else:
                self._retry_seconds = RETRY_SECONDS
        if _Stale.PODS in stale:
            metadata = self._pool.metadata
            self._pods = await self._api.pods(metadata.namespace, metadata.name, not_older_than=self._pods_version)
        return True

    async def _apply(self) -> Address | Condition:
        """Return the address of the metaserver's admin API, or the Ready condition that says why it has none."""
        pool = self._pool
        self._rules = await self._api.rules(pool.metadata.namespace)
        manifests = metaserver_service(pool), metaserver_deployment(pool, self._image, self._rules)
        try:
            for manifest in manifests:
                existing = await self._api.existing(manifest)
                if existing and not is_ours(existing):
                    return _name_taken(pool, manifest["kind"])
            token_refused = await self._ensure_token()
            service, deployment = [await self._api.apply(manifest) for manifest in manifests]
        except ApiError as error:
            return _refused(error)
        if deployment["status"].get("readyReplicas"):
            return Address(service["spec"]["clusterIP"], names.METASERVER_ADMIN_PORT)
        return token_refused or _starting(pool)

    async def _ensure_token(self) -> Condition | None:
        """A refusal may mean nothing: a quota that is full refuses a Secret even if it is already there."""
        try:
            await self._api.create_if_absent(token_secret(self._pool, secrets.token_urlsafe(32)))
        except ApiError as error:
            return _refused(error)
        return None

    async def _report(self) -> None:
        ready, metaserver = await self._ask_metaserver()
        members = metaserver.members if metaserver else None
        now = self._clock.time()
        sharing = self._sharing.evaluate(self._pool, self._pods, members, now)
        hit_rate = self._hit_rate.observe(self._pods, members or [], now)
        conditions = {"Ready": ready, "Sharing": sharing.condition}
        status = status_of(self._pool, conditions, metaserver, hit_rate, now)
        if last_event := await self._post_hand_overs(metaserver.hand_overs if metaserver else []):
            status[LAST_EVENT_FIELD] = last_event
        events = events_for(ready, sharing)
        if self._posted is None:
            self._posted = _posted_earlier(self._pool, events)
        try:
            await self._write_status(status)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            self._stale.add(_Stale.POOL)  # the next pass judges the newer pool
            return
        for event in sorted(events - self._posted):
            with suppress(ApiError):  # the status and the log say the same
                await self._post(event, name=f"kvpool-{secrets.token_hex(10)}")
        self._posted = events

    async def _ask_metaserver(self) -> tuple[Condition, MetaserverStatus | None]:
        """Return the Ready condition, and the metaserver's answer if it gave one."""
        if isinstance(self._metaserver, Condition):
            return self._metaserver, None
        answer = await self._fetch_status(self._metaserver)
        if answer is None:  # a Service loses a connection or so when the pod behind it changes
            await self._clock.sleep(PASS_SECONDS)
            answer = await self._fetch_status(self._metaserver)
        if answer is None:
            return _unreachable(self._pool), None
        serving = Condition("True", Reason.SERVING, "The metaserver serves.")
        return memory_warning(self._pool, self._rules, answer.members) or serving, answer

    async def _write_status(self, status: Json) -> None:
        before = self._pool.status
        changed = {name for name in status.keys() | before.keys() if status.get(name) != before.get(name)}
        if not changed:
            return
        if changed.issubset(FIGURES) and self._clock.monotonic() < self._figures_at:
            return
        self._pool = await self._api.set_status(self._pool, status)
        self._figures_at = self._clock.monotonic() + FIGURES_SECONDS

    async def _post_hand_overs(self, hand_overs: list[HandOver]) -> str | None:
        """Return the name of the pool's latest such Event. One that is refused waits, and holds up no status."""
        last: str | None = self._pool.status.get(LAST_EVENT_FIELD)
        if self._clock.monotonic() < self._hand_overs_at:
            return last
        try:
            for name, event in events_to_post(self._pool, hand_overs).items():
                await self._post(event, name=name)
                last = name
        except ApiError as error:
            log.warning("%s: cannot post the Event of a hand-over, and will try again: %s", self._label, error)
            self._hand_overs_at = self._clock.monotonic() + RESYNC_SECONDS
        return last

    async def _post(self, event: KubeEvent, *, name: str) -> None:
        log.info("%s: %s: %s", self._label, event.reason, event.message)
        await self._api.create_if_absent(event.manifest(self._pool, name=name, now=self._clock.time()))


def _posted_earlier(pool: KVPool, events: set[KubeEvent]) -> set[KubeEvent]:
    """Whoever wrote a condition has also posted its Event."""
    said = " ".join(pool.condition(kind).get("message", "") for kind in ("Ready", "Sharing"))
    return {event for event in events if event.message in said}


def _name_taken(pool: KVPool, kind: str) -> Condition:
    message = f"A {kind} named {pool.metaserver_name} is not kvpool's. Rename it or the pool."
    return Condition("False", Reason.APPLY_FAILED, message)


def _unreachable(pool: KVPool) -> Condition:
    message = (
        f"The operator gets no answer from Service {pool.metaserver_name}. If that lasts, allow TCP port "
        f"{names.METASERVER_ADMIN_PORT} from the operator's pod in your NetworkPolicies."
    )
    return Condition("False", Reason.METASERVER_UNREACHABLE, message)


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
