"""Decide on one pod that is being created. The answer is never a refusal: at worst, the pod as it is and a warning."""

import asyncio
import logging
import textwrap
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple, TypeVar

import msgspec

from kvpool_operator.injection import disk, disk_checks, mesh, sidecar_resources
from kvpool_operator.injection.disk_checks import NoDisk
from kvpool_operator.injection.inject import injected
from kvpool_operator.injection.pod_settings import CannotJoin, PodSettings, has_sidecar, pod_settings
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import DiskSpec, Image, Json, KVPool, NamespaceRules, Pod
from kvpool_operator.resources.bounds import without_usage
from kvpool_operator.resources.fitting import NoRoom
from kvpool_operator.resources.metaserver import metaserver_deployment, metaserver_service

T = TypeVar("T")
log = logging.getLogger(__name__)

# A pool and its pods are often applied together, in any order. Two such waits fit in the webhook's timeout.
_TRIES = 14
_PAUSE_SECONDS = 0.25

_MAX_REFUSAL = 350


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
        return await _with_sidecar(manifest, api, image)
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
        await _rules_to_fit(pod, pod_settings(pod, pool)._replace(disk=None), api)  # raises if the pod cannot join
        namespace = await api.namespace(pod.metadata.namespace)
        return mesh.exclusions(pool, pod.metadata.annotations, namespace.annotations)
    except (CannotJoin, NoRoom):  # `admit` gives the warning
        return {}
    except Exception as error:  # kopf would turn it into a refusal
        log.error("A pod got no annotations for a mesh: %s", error, exc_info=not isinstance(error, ApiError))
        return {}


async def _with_sidecar(manifest: Json, api: KubeApi, image: Image) -> Admission:
    pod = msgspec.convert(manifest, Pod)
    if has_sidecar(pod):
        return Admission(manifest, Outcome.INJECTED)
    pool = await _pool_of(pod, api)
    settings = pod_settings(pod, pool)
    metaserver_ip, namespace, (rules, no_disk) = await asyncio.gather(
        _metaserver_ip(pod, pool, api), api.namespace(pod.metadata.namespace), _fit(pod, settings, api, image)
    )
    made = injected(manifest, pool, image, metaserver_ip, namespace.annotations, rules, no_disk)
    return Admission(made, Outcome.INJECTED, f"kvpool added no disk. {no_disk}" if no_disk else None)


async def _metaserver_ip(pod: Pod, pool: KVPool, api: KubeApi) -> str | None:
    if not pod.spec.lacks_cluster_dns:
        return None
    service = await _read_with_retries(lambda: api.existing(metaserver_service(pool)))
    return service["spec"]["clusterIP"] if service else None


async def _fit(pod: Pod, settings: PodSettings, api: KubeApi, image: Image) -> tuple[NamespaceRules, str]:
    """Return the rules to inject by, and why the pod must do without its pool's disk, if it must."""
    no_disk = ""
    if settings.disk:
        try:
            await _check_disk(pod, settings, settings.disk, api, image)
            return await _rules_to_fit(pod, settings, api), ""
        except NoDisk as error:
            no_disk = str(error)
        except NoRoom as error:
            no_disk = f"{error} Raise it, or lower spec.disk.size."
        except ApiError as error:
            log.error("A pod was admitted with no disk: %s", error)
            no_disk = "The operator could not check spec.disk.volume, and its log says why."
    return await _rules_to_fit(pod, settings._replace(disk=None), api), no_disk


async def _check_disk(pod: Pod, settings: PodSettings, spec: DiskSpec, api: KubeApi, image: Image) -> None:
    """Raise NoDisk if the disk would harm the pod."""
    namespace, rules = await asyncio.gather(api.namespace(pod.metadata.namespace), api.rules(pod.metadata.namespace))
    disk_checks.check_pod(pod, settings, spec)
    disk_checks.check_pod_security(spec, namespace)
    await _try_volume(disk.volume(spec), metaserver_deployment(settings.pool, image, rules), api)
    disk_checks.check_room_for_claim(spec, rules)
    if name := spec.claim_name:
        claim = await _read_with_retries(lambda: api.claim(pod.metadata.namespace, name))
        disk_checks.check_claim(name, claim, now=time.time())


async def _try_volume(volume: Json, deployment: Json, api: KubeApi) -> None:
    """Only the API server knows each source's fields, and the cluster's admission policies.

    The operator may create no pod, even as a dry run. So it tries the volume in a pod template that is known to pass.
    """
    deployment["spec"]["template"]["spec"]["volumes"].append(volume)
    try:
        await api.apply(deployment, dry_run=True)
    except ApiError as error:
        if error.status in (None, HTTPStatus.TOO_MANY_REQUESTS):
            raise
        refusal = textwrap.shorten(str(error), _MAX_REFUSAL)
        raise NoDisk(f"Correct spec.disk.volume, which was refused in a dry run: {refusal}.") from error


async def _rules_to_fit(pod: Pod, settings: PodSettings, api: KubeApi) -> NamespaceRules:
    """Raise CannotJoin or NoRoom unless the pod can have a sidecar under them."""
    rules = await api.rules(pod.metadata.namespace)
    try:
        sidecar_resources.resources(pod, settings, rules)
    except NoRoom:
        if not await _is_about_to_have_room(pod, settings.pool, api):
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
