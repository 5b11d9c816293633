"""Decide on one pod that is being created. The answer is never a refusal: at worst, the pod as it is and a warning."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import NamedTuple, TypeVar

import msgspec

from kvpool_operator.injection import mesh, sidecar_resources
from kvpool_operator.injection.inject import injected
from kvpool_operator.injection.pod_settings import CannotJoin, has_sidecar, pod_settings
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Image, Json, KVPool, NamespaceRules, Pod
from kvpool_operator.resources.bounds import without_usage
from kvpool_operator.resources.fitting import NoRoom
from kvpool_operator.resources.metaserver import metaserver_service

T = TypeVar("T")
log = logging.getLogger(__name__)

# A pool and its pods are often applied together, in any order. Two such waits fit in the webhook's timeout.
_TRIES = 14
_PAUSE_SECONDS = 0.25


class Outcome(StrEnum):
    INJECTED = "injected"
    SKIPPED = "skipped"  # for a cause in the pod, its pool or its namespace
    FAILED = "failed"


class Admission(NamedTuple):
    pod: Json
    outcome: Outcome
    warning: str | None = None


async def admit(manifest: Json, api: KubeApi, image: Image) -> Admission:
    try:
        return Admission(await _with_sidecar(manifest, api, image), Outcome.INJECTED)
    except CannotJoin as error:
        outcome, cause = Outcome.SKIPPED, str(error)
    except NoRoom as error:
        outcome, cause = Outcome.SKIPPED, f"{error} Raise it, or lower what the pod or its pool takes."
        # Kept for the status, which could not work it out later: by then the quota is used differently.
        annotations = manifest["metadata"].get("annotations", {}) | {names.NO_ROOM_ANNOTATION: cause}
        manifest = manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}
    except Exception as error:  # kopf would turn it into a refusal
        log.error("A pod was admitted with no sidecar: %s", error, exc_info=not isinstance(error, ApiError))
        outcome, cause = Outcome.FAILED, "The operator's log says why. Create the pod again."
    return Admission(manifest, outcome, f"kvpool added no sidecar. {cause}")


async def mesh_annotations(manifest: Json, api: KubeApi) -> dict[str, str]:
    """Return the mesh's annotations for a pod that is going to get the sidecar, and none for any other.

    Istio's webhook reads them, and runs before the one that adds the sidecar. So another of ours adds them before it.
    """
    try:
        pod = msgspec.convert(manifest, Pod)
        if has_sidecar(pod):
            return {}
        pool = await _pool_of(pod, api)
        await _rules_to_fit(pod, pool, api)  # raises if the pod cannot join
        return mesh.exclusions(pool, pod.metadata.annotations, await api.namespace_annotations(pod.metadata.namespace))
    except (CannotJoin, NoRoom):  # `admit` gives the warning
        return {}
    except Exception as error:  # kopf would turn it into a refusal
        log.error("A pod got no annotations for a mesh: %s", error, exc_info=not isinstance(error, ApiError))
        return {}


async def _with_sidecar(manifest: Json, api: KubeApi, image: Image) -> Json:
    pod = msgspec.convert(manifest, Pod)
    if has_sidecar(pod):
        return manifest
    pool = await _pool_of(pod, api)
    service = None
    if pod.spec.lacks_cluster_dns:
        wanted = metaserver_service(pool)
        service = await _read_with_retries(lambda: api.existing(wanted))
    metaserver_ip = service["spec"]["clusterIP"] if service else None
    annotations, rules = await asyncio.gather(
        api.namespace_annotations(pod.metadata.namespace), _rules_to_fit(pod, pool, api)
    )
    return injected(manifest, pool, image, metaserver_ip, annotations, rules)


async def _rules_to_fit(pod: Pod, pool: KVPool, api: KubeApi) -> NamespaceRules:
    """Raise CannotJoin or NoRoom unless the pod can have a sidecar under them."""
    settings, rules = pod_settings(pod, pool), await api.rules(pod.metadata.namespace)
    try:
        sidecar_resources.resources(pod, settings, rules)
    except NoRoom:
        if not await _is_about_to_have_room(pod, pool, api):
            raise
        rules = without_usage(rules)
        sidecar_resources.resources(pod, settings, rules)
    return rules


async def _is_about_to_have_room(pod: Pod, pool: KVPool, api: KubeApi) -> bool:
    """In a rollout, a pod that is ending still fills the quota. Its successor had better wait than have no cache.

    The quota refuses it meanwhile, and its controller tries again.
    """
    if not pod.metadata.owner_references:
        return False
    pods = await api.pods(pool.metadata.namespace, pool.metadata.name, not_older_than=0)
    # Once the grace period is over, a quota no longer counts the pod, even if it is stuck.
    return any(ends.timestamp() > time.time() for each in pods if (ends := each.metadata.deletion_timestamp))


async def _pool_of(pod: Pod, api: KubeApi) -> KVPool:
    namespace, name = pod.metadata.namespace, pod.metadata.labels.get(names.POOL_LABEL, "")
    # Read afresh: a watch could still hold the salt from before the `kubectl apply` that also made this pod.
    pool = await _read_with_retries(lambda: api.pool(namespace, name)) if name else None
    if pool is None:
        raise CannotJoin(f"Namespace {namespace} has no KVPool named {name!r}. Create it, and then the pod again.")
    return pool


async def _read_with_retries(read: Callable[[], Awaitable[T | None]]) -> T | None:
    for _ in range(_TRIES):
        if (found := await read()) is not None:
            return found
        await asyncio.sleep(_PAUSE_SECONDS)
    return None
