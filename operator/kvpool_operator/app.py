"""Wire the reconcilers, the election and the webhook to kopf.

Only event handlers are used. Timers, daemons and delete handlers would put a finalizer on each pool, which blocks its
deletion once the operator is gone.
"""

import asyncio
import itertools
import logging
import os
import socket
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import kopf
import msgspec
from kubernetes.aio import client, config

from kvpool_common.address import Address
from kvpool_common.errors import StartupError
from kvpool_operator.election import Election
from kvpool_operator.injection import webhook
from kvpool_operator.injection.pool_numbers import AmbiguousValue, with_fractions_as_text
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Image, KVPool, Pod
from kvpool_operator.metrics import Metrics, Readings
from kvpool_operator.missing_sidecars import MissingSidecars
from kvpool_operator.pools import Pools
from kvpool_operator.reconciler import Reconciler, SystemClock
from kvpool_operator.servers import WebhookServer, serving_admin
from kvpool_operator.status.metaserver_client import fetch_status

# The API server ends each watch after this long, and kopf starts the next. One that stays open but silent is cut.
WATCH_SECONDS = 50


class Operator:
    def __init__(
        self, api: KubeApi, session: aiohttp.ClientSession, server: WebhookServer, *, image: Image, lease_namespace: str
    ) -> None:
        self._api, self._server, self._image = api, server, image
        clock, fetch = SystemClock(), partial(fetch_status, session)
        self._pools = Pools(lambda pool: Reconciler(pool, image, api=api, fetch_status=fetch, clock=clock))
        # A container that starts again has the same, and need not wait for its own Lease to expire.
        identity = f"{socket.gethostname()}_{os.getpid()}"
        self._election = Election(
            api, namespace=lease_namespace, identity=identity, on_change=self._pools.set_leading, clock=clock
        )
        self._missing = MissingSidecars(api)
        self.metrics = Metrics(lambda: Readings(self._election.is_leading, self._pools.failing, self._missing.counts))
        self._background: list[asyncio.Task[None]] = []

    async def run(self, namespaces: Sequence[str]) -> None:
        """Until a signal comes. If one part fails, all end."""
        async with asyncio.TaskGroup() as tasks:
            self._background = [tasks.create_task(self._election.run()), tasks.create_task(self._missing.run())]
            await kopf.operator(
                registry=self._registry(),
                settings=_settings(self._server),
                standalone=True,
                clusterwide=not namespaces,
                namespaces=namespaces,
            )
            await self.on_exit()

    def unready(self) -> str | None:
        if self._election.is_cut_off:  # it could add no sidecar, and another replica may
            return "The API server does not answer."
        return None if self._server.is_listening else "The webhook is starting."

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event("kvpool.io/v1alpha1", "kvpools", registry=registry)(self.on_pool)
        kopf.on.event("v1", "pods", registry=registry)(self.on_pod)
        kopf.on.event("v1", "services", registry=registry)(self.on_owned)
        kopf.on.event("apps/v1", "deployments", registry=registry)(self.on_owned)
        kopf.on.mutate("v1", "pods", id="inject", registry=registry)(self.on_admission)
        kopf.on.mutate("v1", "pods", id="mesh", registry=registry)(self.on_admission_before_mesh)
        kopf.on.mutate("kvpool.io/v1alpha1", "kvpools", id="numbers", registry=registry)(self.on_admission_of_pool)
        kopf.on.cleanup(registry=registry)(self.on_exit)
        return registry

    async def on_pool(self, body: kopf.Body, type: str | None, **_: Any) -> None:
        pool = msgspec.convert(dict(body), KVPool)
        if type == "DELETED":
            self._pools.deleted(pool)
        else:
            self._pools.changed(pool)

    async def on_pod(self, body: kopf.Body, **_: Any) -> None:
        if reconciler := self._reconciler_of(body, names.POOL_LABEL):
            reconciler.pods_changed(int(body.metadata["resourceVersion"]))
        self._missing.pod_changed(msgspec.convert(dict(body), Pod))

    async def on_owned(self, body: kopf.Body, **_: Any) -> None:
        if reconciler := self._reconciler_of(body, names.INSTANCE_LABEL):
            reconciler.objects_changed()

    async def on_admission(self, body: kopf.Body, patch: kopf.Patch, warnings: list[str], **_: Any) -> None:
        began = time.monotonic()
        admission = await webhook.admit(dict(body), self._api, self._image)
        self.metrics.note_admission(admission.outcome, time.monotonic() - began)
        patch.fns.append(lambda pod: pod.update(admission.pod))  # type: ignore[typeddict-item]
        if admission.warning:
            warnings.append(admission.warning)

    async def on_admission_before_mesh(self, body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        if annotations := await webhook.mesh_annotations(dict(body), self._api):
            patch.metadata.annotations.update(annotations)

    async def on_admission_of_pool(self, body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        try:
            manifest = with_fractions_as_text(dict(body))
        except AmbiguousValue as error:
            raise kopf.AdmissionError(str(error), code=422) from error
        patch.fns.append(lambda pool: pool.update(manifest))  # type: ignore[typeddict-item]

    async def on_exit(self, **_: Any) -> None:
        """End the reconcilers, which kopf would wait for, and hand the Lease back."""
        for task in self._background:
            task.cancel()
        await asyncio.wait(self._background)

    def _reconciler_of(self, body: kopf.Body, pool_label: str) -> Reconciler | None:
        return self._pools.reconciler(body.metadata.namespace or "", body.metadata.labels.get(pool_label, ""))


class _Pauses:
    """Between kopf's tries of a watch. After the last it would exit, as for one listed namespace that is deleted."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 4, 8), itertools.repeat(15))


def _settings(server: WebhookServer) -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    chosen.scanning.disabled = True  # it needs the right to watch all namespaces and CRDs
    chosen.posting.enabled = False
    chosen.networking.error_backoffs = _Pauses()
    chosen.queueing.idle_timeout = 1
    chosen.networking.connect_timeout = 10
    chosen.networking.request_timeout = 60
    chosen.watching.server_timeout = WATCH_SECONDS
    chosen.watching.client_timeout = chosen.watching.inactivity_timeout = WATCH_SECONDS * 1.2
    chosen.watching.chunk_size = 100
    chosen.watching.label_selectors["v1", "pods"] = names.POOL_LABEL
    for resource in (("v1", "services"), ("apps/v1", "deployments")):
        chosen.watching.label_selectors[resource] = f"{names.NAME_LABEL}={names.METASERVER}"
    chosen.admission.server = server
    return chosen


async def run(
    *, image: Image, listen: Address, admin: Address, tls_dir: Path, namespaces: Sequence[str], lease_namespace: str
) -> None:
    """With no `namespaces`, serve them all."""
    for chatty in ("kopf", "aiohttp.access"):  # a line for each event, and for each pod admitted
        logging.getLogger(chatty).setLevel(logging.WARNING)
    server = WebhookServer(listen, tls_dir)
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ:  # the same order as kopf's login
            config.load_incluster_config()
        else:
            await config.load_kube_config()
    except config.ConfigException as error:
        raise StartupError("Found no cluster. Run the operator from its Helm chart, or set KUBECONFIG.") from error
    # No keep-alive, so that no answer comes from a metaserver that is being replaced.
    connector = aiohttp.TCPConnector(force_close=True)
    async with client.ApiClient() as api_client, aiohttp.ClientSession(connector=connector) as session:
        api = KubeApi(api_client)
        await _check_rights(api, namespaces, lease_namespace)
        operator = Operator(api, session, server, image=image, lease_namespace=lease_namespace)
        async with serving_admin(admin, unready=operator.unready, metrics=operator.metrics.text):
            await operator.run(namespaces)


async def _check_rights(api: KubeApi, namespaces: Sequence[str], lease_namespace: str) -> None:
    try:
        await api.lease(lease_namespace, names.OPERATOR)
    except ApiError as error:
        raise StartupError(
            f"Cannot read its Lease: {error}. Check --lease-namespace, and the chart's rights."
        ) from error
    refusals = []
    for namespace in namespaces or [""]:
        try:
            await api.check(namespace or None)
            return  # a namespace that has been deleted must not keep the operator from the others
        except ApiError as error:
            refusals.append(error)
    raise StartupError(f"Cannot list KVPools: {refusals[0]}. The Helm chart has their CRD and the rights.")
