"""The operator's calls to the API server. The chart's ClusterRole allows these, kopf's watches, and no more.

They use the `kubernetes` client's transport without its generated models, which cost 30 MB and an object per field.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Json, KubeStruct, KVPool, ObjectMeta, Pod

_POOLS = "/apis/kvpool.io/v1alpha1"
_TIMEOUT = aiohttp.ClientTimeout(total=20)


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _PodList(KubeStruct, frozen=True):
    items: list[Pod] | None = None


class KubeApi:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        # Reconcilers take turns, so that many pools at once leave the API server time for the webhook's calls.
        self.turn = asyncio.Semaphore(2)

    async def check(self) -> None:
        await self._call("GET", f"{_POOLS}/kvpools", limit="1")

    async def pool(self, namespace: str, name: str) -> KVPool | None:
        found = await self._get(f"{_POOLS}/namespaces/{namespace}/kvpools/{name}")
        return msgspec.convert(found, KVPool) if found else None

    async def namespace_annotations(self, namespace: str) -> dict[str, str]:
        found = await self._get(f"/api/v1/namespaces/{namespace}")
        return msgspec.convert(found["metadata"], ObjectMeta).annotations if found else {}

    async def pods(self, pool: KVPool, *, not_older_than: int) -> list[Pod]:
        """Naming a version lets the API server answer from its cache, instead of decoding the namespace's pods."""
        body = await self._call(
            "GET",
            f"/api/v1/namespaces/{pool.metadata.namespace}/pods",
            labelSelector=f"{names.POOL_LABEL}={pool.metadata.name}",
            resourceVersion=str(not_older_than),
        )
        return msgspec.json.decode(body, type=_PodList).items or []

    async def set_status(self, pool: KVPool, status: Json) -> None:
        path = f"{_POOLS}/namespaces/{pool.metadata.namespace}/kvpools/{pool.metadata.name}/status"
        patch = [{"op": "add", "path": "/status", "value": status}]  # "add" replaces what is there
        await self._call("PATCH", path, patch, "application/json-patch+json")

    async def existing(self, manifest: Json) -> Json | None:
        return await self._get(_path(manifest))

    async def apply(self, manifest: Json) -> Json:
        kind = "application/apply-patch+yaml"
        body = await self._call("PATCH", _path(manifest), manifest, kind, fieldManager="kvpool", force="true")
        return msgspec.json.decode(body, type=Json)

    async def create_if_absent(self, manifest: Json) -> None:
        collection = _path(manifest).rpartition("/")[0]
        try:
            await self._call("POST", collection, manifest, dryRun="All")  # a real try uses up quota even if it fails
            await self._call("POST", collection, manifest)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def _get(self, path: str) -> Json | None:
        try:
            return msgspec.json.decode(await self._call("GET", path), type=Json)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _call(
        self, method: str, path: str, body: Any = None, content_type: str = "application/json", **query: str
    ) -> bytes:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": content_type, "Accept": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            reply = await self._client.call_api(*request, _request_timeout=_TIMEOUT)
            data: bytes = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(f"the API server does not answer ({str(error) or 'timed out'})") from error
        if reply.status >= HTTPStatus.BAD_REQUEST:
            is_status = reply.headers.get("Content-Type") == "application/json"
            raise ApiError(msgspec.json.decode(data)["message"] if is_status else reply.reason, reply.status)
        return data


def _path(manifest: Json) -> str:
    version, metadata = manifest["apiVersion"], manifest["metadata"]
    root = "apis" if "/" in version else "api"
    return f"/{root}/{version}/namespaces/{metadata['namespace']}/{manifest['kind'].lower()}s/{metadata['name']}"
