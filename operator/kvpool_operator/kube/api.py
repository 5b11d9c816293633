"""The operator's calls to the API server. The chart's roles allow these, kopf's watches, and no more.

They go through the `kubernetes` package's dynamic client, which can hand back a reply as it came. Its typed API classes
import the generated models, which cost 30 MB, and would make an object of each field of each pod.

The resources are declared here instead of discovered. Discovery keeps a cache file, and the operator's pod has no
folder that it may write to.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient, ApiException
from kubernetes.aio.dynamic import DynamicClient, Resource

from kvpool_operator.kube import names
from kvpool_operator.kube.models import (
    Claim,
    Json,
    KubeStruct,
    KVPool,
    LimitRange,
    NamespaceRules,
    ObjectMeta,
    Pod,
    ResourceQuota,
)

T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(total=20)

_NAMESPACES = Resource(prefix="api", api_version="v1", kind="Namespace", name="namespaces")
_PODS = Resource(prefix="api", api_version="v1", kind="Pod", name="pods", namespaced=True)
_LIMIT_RANGES = Resource(prefix="api", api_version="v1", kind="LimitRange", name="limitranges", namespaced=True)
_QUOTAS = Resource(prefix="api", api_version="v1", kind="ResourceQuota", name="resourcequotas", namespaced=True)
_CLAIMS = Resource(
    prefix="api", api_version="v1", kind="PersistentVolumeClaim", name="persistentvolumeclaims", namespaced=True
)
_LEASES = Resource(
    prefix="apis", group="coordination.k8s.io", api_version="v1", kind="Lease", name="leases", namespaced=True
)
_POOLS = Resource(
    prefix="apis",
    group="kvpool.io",
    api_version="v1alpha1",
    kind="KVPool",
    name="kvpools",
    namespaced=True,
    subresources={"status": {"kind": "KVPool", "name": "kvpools/status", "namespaced": True}},
)
_OWNED = {
    resource.kind: resource
    for resource in (
        Resource(prefix="api", api_version="v1", kind="Event", name="events", namespaced=True),
        Resource(prefix="api", api_version="v1", kind="Secret", name="secrets", namespaced=True),
        Resource(prefix="api", api_version="v1", kind="Service", name="services", namespaced=True),
        Resource(prefix="apis", group="apps", api_version="v1", kind="Deployment", name="deployments", namespaced=True),
    )
}


class ApiError(Exception):
    """`status` is the HTTP status of a refusal, or None if the API server did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _List(KubeStruct, frozen=True):
    items: list[msgspec.Raw] | None = None


class KubeApi:
    def __init__(self, client: ApiClient) -> None:
        self._client = DynamicClient(client)  # not awaited, since that would start discovery
        # Reconcilers take turns, so that many pools at once leave the API server time for the webhook's calls.
        self.turn = asyncio.Semaphore(2)

    async def check(self, namespace: str | None = None) -> None:
        """Raise ApiError unless the CRD is there and the operator may list its objects, by default everywhere."""
        await _call(self._client.get, _POOLS, namespace=namespace, limit=1)

    async def pool(self, namespace: str, name: str) -> KVPool | None:
        found = await self._get(_POOLS, name=name, namespace=namespace)
        return msgspec.convert(found, KVPool) if found else None

    async def namespace(self, name: str) -> ObjectMeta:
        found = await self._get(_NAMESPACES, name=name)
        return msgspec.convert(found["metadata"], ObjectMeta) if found else ObjectMeta(name)

    async def claim(self, namespace: str, name: str) -> Claim | None:
        found = await self._get(_CLAIMS, name=name, namespace=namespace)
        return msgspec.convert(found, Claim) if found else None

    async def rules(self, namespace: str) -> NamespaceRules:
        return NamespaceRules(
            *await asyncio.gather(
                self._list(_LIMIT_RANGES, LimitRange, namespace=namespace),
                self._list(_QUOTAS, ResourceQuota, namespace=namespace),
            )
        )

    async def pods(self, namespace: str, pool: str, *, not_older_than: int) -> list[Pod]:
        """Naming a version lets the API server answer from its cache, instead of decoding the namespace's pods."""
        selector = f"{names.POOL_LABEL}={pool}"
        return await self._list(
            _PODS, Pod, namespace=namespace, label_selector=selector, resource_version=not_older_than
        )

    async def set_status(self, pool: KVPool, status: Json) -> KVPool:
        """Return the pool as it is stored now. It is refused with a conflict if `pool` was not the latest."""
        body = await _call(
            self._client.patch,
            _POOLS.subresources["status"],
            name=pool.metadata.name,
            namespace=pool.metadata.namespace,
            body=[
                {"op": "replace", "path": "/metadata/resourceVersion", "value": pool.metadata.resource_version},
                {"op": "add", "path": "/status", "value": status},  # "add" replaces what is there
            ],
            content_type="application/json-patch+json",
        )
        return msgspec.json.decode(body, type=KVPool)

    async def lease(self, namespace: str, name: str) -> Json | None:
        return await self._get(_LEASES, name=name, namespace=namespace)

    async def write_lease(self, lease: Json) -> None:
        """Create it, or replace the version that it names. Whoever comes second is refused with a conflict."""
        write = self._client.replace if "resourceVersion" in lease["metadata"] else self._client.create
        await _call(write, _LEASES, body=lease)

    async def existing(self, manifest: Json) -> Json | None:
        metadata = manifest["metadata"]
        return await self._get(_OWNED[manifest["kind"]], name=metadata["name"], namespace=metadata["namespace"])

    async def apply(self, manifest: Json, *, dry_run: bool = False) -> Json:
        body = await _call(
            self._client.server_side_apply,
            _OWNED[manifest["kind"]],
            body=manifest,
            field_manager="kvpool",
            force_conflicts=True,
            dry_run="All" if dry_run else None,
        )
        return msgspec.json.decode(body, type=Json)

    async def create_if_absent(self, manifest: Json) -> None:
        resource = _OWNED[manifest["kind"]]
        try:
            # A dry run comes first, since a real try uses up quota even if it fails.
            await _call(self._client.create, resource, body=manifest, dry_run="All")
            await _call(self._client.create, resource, body=manifest)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _list(self, resource: Resource, kind: type[T], **options: Any) -> list[T]:
        listed = msgspec.json.decode(await _call(self._client.get, resource, **options), type=_List)
        return [msgspec.json.decode(item, type=kind) for item in listed.items or []]

    async def _get(self, resource: Resource, *, name: str, namespace: str | None = None) -> Json | None:
        try:
            body = await _call(self._client.get, resource, name=name, namespace=namespace)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
        return msgspec.json.decode(body, type=Json)


async def _call(verb: Callable[..., Awaitable[aiohttp.ClientResponse]], resource: Resource, **options: Any) -> bytes:
    """Call one of the dynamic client's methods, and return the reply's body or raise ApiError."""
    try:
        reply = await verb(resource, serialize=False, _request_timeout=_TIMEOUT, **options)
        return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ApiError(f"the API server does not answer ({str(error) or 'timed out'})") from error
    except ApiException as error:
        is_status = error.headers.get("Content-Type") == "application/json"  # a proxy's refusal may be a web page
        message = msgspec.json.decode(error.body)["message"] if is_status else error.reason
        raise ApiError(message, error.status) from error
