"""The requests and limits of the containers that a pod gains: computed, then the pool's own, then its namespace's."""

from typing import NamedTuple

from kvpool_common.api.sidecar_memory import USUAL_PROCESS_BYTES, memory_beside_pool, memory_for_disk
from kvpool_operator.injection import disk
from kvpool_operator.injection.pod_settings import CannotJoin, PodSettings
from kvpool_operator.kube.models import Json, NamespaceRules, Pod, ResourceRequirements, amount, exact
from kvpool_operator.resources import containers
from kvpool_operator.resources.bounds import Bounds, bounds_for, quota_that_only_we_would_bring, total, written
from kvpool_operator.resources.fitting import CPU_LIMIT, SCRATCH_SPACE, fitted

_MIB = 1 << 20
_LEAST_BYTES = 256 * _MIB  # for the processes, where a rule leaves less than the usual
_LEAST_CPU = "50m"
_CPU_SHARE, _SMALLEST_SHARE = 8, "250m"


class Resources(NamedTuple):
    of_sidecar: Json
    of_installer: Json  # and of the other init containers that run once


def resources(pod: Pod, settings: PodSettings, rules: NamespaceRules) -> Resources:
    """Raise NoRoom if the namespace's rules leave too little."""
    if quota := quota_that_only_we_would_bring(pod.spec, rules):
        raise CannotJoin(
            f"With a sidecar the pod would fall under ResourceQuota {quota}, which refuses containers that state no "
            "resources. Give them requests and limits."
        )
    bounds = bounds_for(pod.spec, rules)
    cpu_limit = _share_of_cpu(pod) if bounds.get("cpu", Bounds()).quota.is_finite() else None
    wanted = _wanted(pod, settings, cpu_limit, limit_is_free=not bounds.get("memory", Bounds()).caps_limits)
    floors: Json = {"cpu": _LEAST_CPU, "memory": _memory(settings, _LEAST_BYTES)}
    if scratch := disk.scratch_space(pod, settings.disk):
        floors[SCRATCH_SPACE] = max(scratch.values())
    sidecar = fitted(wanted, bounds, floors=floors)
    installer = {
        side: {name: value for name, value in amounts.items() if name == "cpu"} | {"memory": "128Mi"}
        for side, amounts in sidecar.items()
    }
    return Resources(sidecar, fitted(installer, bounds, floors={"cpu": _LEAST_CPU}))


def _share_of_cpu(pod: Pod) -> str:
    """Under a quota, what one sidecar takes is missing for later pods. So it goes by the size of its own."""
    share = total(pod.spec, "limits", "cpu") / _CPU_SHARE
    return written("cpu", min(max(share, exact(_SMALLEST_SHARE)), exact(CPU_LIMIT)))


def _wanted(pod: Pod, settings: PodSettings, cpu_limit: str | None, *, limit_is_free: bool) -> Json:
    page, guaranteed = settings.pool.spec.huge_page_size, _is_guaranteed(pod)
    needed: Json = {"memory": _mebibytes(_memory(settings, USUAL_PROCESS_BYTES))}
    limits = needed | ({"cpu": cpu_limit} if cpu_limit else {})
    if page:
        needed[f"hugepages-{page}"] = limits[f"hugepages-{page}"] = _mebibytes(settings.size)
        # Some nodes count hugepages against the memory limit too. A higher limit reserves nothing, unless the pod is
        # Guaranteed or a rule goes by it. There the sidecar says what to set, should its node be one of those.
        if limit_is_free and not guaranteed:
            limits["memory"] = _mebibytes(_memory(settings, USUAL_PROCESS_BYTES) + settings.size)
    ours = {"requests": needed | {"cpu": "100m"}, "limits": limits}
    for side, count in disk.scratch_space(pod, settings.disk).items():
        ours[side][SCRATCH_SPACE] = _mebibytes(count)
    theirs = settings.pool.spec.sidecar.resources
    merged = containers.overridden(ResourceRequirements(**ours), theirs)
    if guaranteed:
        # A CPU limit throttles leases and fetches, so it is set only where the pod's class or a rule depends on it.
        cpu = (theirs.requests | theirs.limits).get("cpu", cpu_limit or CPU_LIMIT)
        kept = {"cpu": cpu, "memory": merged["limits"]["memory"]}
        return {side: amounts | kept for side, amounts in merged.items()}
    return merged


def _memory(settings: PodSettings, for_processes: int) -> int:
    beside_pool = memory_beside_pool(settings.size, for_processes)
    if settings.disk:
        beside_pool += memory_for_disk(disk.size(settings.disk))
    return beside_pool if settings.pool.spec.huge_page_size else beside_pool + settings.size


def _mebibytes(count: int) -> str:
    return f"{-(-count // _MIB)}Mi"


def _is_guaranteed(pod: Pod) -> bool:
    own = pod.spec.resources
    stated = [own] if own.has_cpu_or_memory else []  # the pod's own then decide
    return all(
        name in limits and amount(requests.get(name, limits[name])) == amount(limits[name])
        for requests, limits in (
            (r.requests, r.limits) for r in stated or [c.resources for c in pod.spec.all_containers]
        )
        for name in ("cpu", "memory")
    )
