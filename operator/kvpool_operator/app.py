"""Wire the reconcilers and the webhook to kopf.

Only event handlers are used. Timers, daemons and delete handlers would put a finalizer on each pool, which blocks its
deletion once the operator is gone.
"""

import asyncio
import logging
import os
import ssl
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import kopf
import msgspec
from kubernetes.aio import client, config

from kvpool_common.address import Address
from kvpool_common.errors import StartupError
from kvpool_common.serving.listening import listen_on
from kvpool_common.serving.strangers import Strangers
from kvpool_operator.injection import webhook
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Image, KVPool
from kvpool_operator.reconciler import Reconciler, SystemClock
from kvpool_operator.status.events import KubeEvent
from kvpool_operator.status.metaserver_client import fetch_status

# The API server ends each watch after this long, and kopf starts the next. One that stays open but silent is cut.
WATCH_SECONDS = 50

_MAX_WEBHOOK_CONNECTIONS = 256


class _Running(NamedTuple):
    uid: str
    reconciler: Reconciler
    task: asyncio.Task[None]


class Operator:
    def __init__(self, api: KubeApi, session: aiohttp.ClientSession, image: Image) -> None:
        self._api, self._session, self._image = api, session, image
        self._running: dict[tuple[str, str], _Running] = {}

    def registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        kopf.on.event("kvpool.io/v1alpha1", "kvpools", registry=registry)(self.on_pool)
        kopf.on.event("v1", "pods", registry=registry)(self.on_pod)
        kopf.on.event("v1", "services", registry=registry)(self.on_owned)
        kopf.on.event("apps/v1", "deployments", registry=registry)(self.on_owned)
        kopf.on.mutate("v1", "pods", id="inject", registry=registry)(self.on_admission)
        kopf.on.mutate("v1", "pods", id="mesh", registry=registry)(self.on_admission_before_mesh)
        kopf.on.cleanup(registry=registry)(self.on_exit)
        return registry

    async def on_pool(self, body: kopf.Body, type: str | None, **_: Any) -> None:
        pool = msgspec.convert(dict(body), KVPool)
        key, uid = (pool.metadata.namespace, pool.metadata.name), pool.metadata.uid
        known = self._running.get(key)
        if type == "DELETED":
            if known and known.uid == uid:  # kopf may tell of a new pool before the end of the old one of that name
                self._running.pop(key).task.cancel()
        elif known and known.uid == uid:
            known.reconciler.pool_changed(pool)
        else:
            if known:
                known.task.cancel()
            reconciler = Reconciler(
                pool,
                self._image,
                api=self._api,
                fetch_status=partial(fetch_status, self._session),
                post_event=_post_event,
                clock=SystemClock(),
            )
            self._running[key] = _Running(uid, reconciler, asyncio.create_task(reconciler.run()))

    async def on_pod(self, body: kopf.Body, **_: Any) -> None:
        if reconciler := self._reconciler_of(body, names.POOL_LABEL):
            reconciler.pods_changed(int(body.metadata["resourceVersion"]))

    async def on_owned(self, body: kopf.Body, **_: Any) -> None:
        if reconciler := self._reconciler_of(body, names.INSTANCE_LABEL):
            reconciler.objects_changed()

    async def on_admission(self, body: kopf.Body, patch: kopf.Patch, warnings: list[str], **_: Any) -> None:
        admission = await webhook.admit(dict(body), self._api, self._image)
        patch.fns.append(lambda pod: pod.update(admission.pod))  # type: ignore[typeddict-item]
        if admission.warning:
            warnings.append(admission.warning)

    async def on_admission_before_mesh(self, body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        if annotations := await webhook.mesh_annotations(dict(body), self._api):
            patch.metadata.annotations.update(annotations)

    async def on_exit(self, **_: Any) -> None:
        for running in self._running.values():
            running.task.cancel()

    def _reconciler_of(self, body: kopf.Body, pool_label: str) -> Reconciler | None:
        running = self._running.get((body.metadata.namespace or "", body.metadata.labels.get(pool_label, "")))
        return running.reconciler if running else None


def _post_event(pool: KVPool, event: KubeEvent) -> None:
    body = kopf.Body(pool.reference | {"metadata": msgspec.to_builtins(pool.metadata)})  # type: ignore[arg-type]
    kopf.event(body, type=event.type, reason=event.reason.value, message=event.message)


def settings(listen: Address, tls_dir: Path) -> kopf.OperatorSettings:
    chosen = kopf.OperatorSettings()
    chosen.scanning.disabled = True  # it needs the right to watch all namespaces and CRDs
    chosen.posting.reporting_component = chosen.posting.reporting_instance = names.OPERATOR
    chosen.posting.event_name_prefix = "kvpool-"
    chosen.queueing.idle_timeout = 1
    chosen.networking.connect_timeout = 10
    chosen.networking.request_timeout = 60
    chosen.watching.server_timeout = WATCH_SECONDS
    chosen.watching.client_timeout = chosen.watching.inactivity_timeout = WATCH_SECONDS * 1.2
    chosen.watching.chunk_size = 100
    chosen.watching.label_selectors["v1", "pods"] = names.POOL_LABEL
    for resource in (("v1", "services"), ("apps/v1", "deployments")):
        chosen.watching.label_selectors[resource] = f"{names.NAME_LABEL}={names.METASERVER}"
    chosen.admission.server = kopf.WebhookServer(
        addr=None if listen.host == "::" else listen.host,  # to asyncio, "::" is IPv6 alone and None is both
        port=listen.port,
        certfile=tls_dir / "tls.crt",
        pkeyfile=tls_dir / "tls.key",
        file_check_interval=2,
    )
    return chosen


async def run(*, image: Image, listen: Address, tls_dir: Path) -> None:
    for chatty in ("kopf", "aiohttp.access"):  # a line for each event, and for each pod admitted
        logging.getLogger(chatty).setLevel(logging.WARNING)
    _check_webhook(listen, tls_dir)
    # kopf's server takes any number of connections, and keeps a silent one for an hour.
    Strangers(listen.port, most=_MAX_WEBHOOK_CONNECTIONS).start()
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
        try:
            await api.check()
        except ApiError as error:
            raise StartupError(f"Cannot list KVPools: {error}. The Helm chart has their CRD and the rights.") from error
        await kopf.operator(
            registry=Operator(api, session, image).registry(),
            settings=settings(listen, tls_dir),
            standalone=True,
            clusterwide=True,
        )


def _check_webhook(listen: Address, tls_dir: Path) -> None:
    """kopf would report these late, and with a traceback."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls_dir / "tls.crt", tls_dir / "tls.key")
    except OSError as error:
        raise StartupError(f"Cannot load tls.crt and tls.key from {tls_dir} ({error}). Check --tls-dir.") from error
    listen_on(listen, flag="--listen").close()
