"""Find what holds a pod back without keeping it from sharing. No I/O and no clock."""

from kvpool_common.api.status import MemberStatus
from kvpool_operator.kube import names
from kvpool_operator.kube.models import KVPool, Pod, amount
from kvpool_operator.resources.fitting import CPU_LIMIT
from kvpool_operator.status.conditions import Reason
from kvpool_operator.status.diagnosis import RESTART, Diagnosis

# These also give a true `Sharing` its reason. The others are Events only.
SHOWN_IN_CONDITION = (
    Reason.DISK_NOT_INJECTED,
    Reason.DISK_UNHEALTHY,
    Reason.SIDECAR_THROTTLED,
    Reason.DISK_WRITES_LIMITED,
)


def advisories(pool: KVPool, pods: list[Pod], members: list[MemberStatus]) -> list[dict[str, Diagnosis]]:
    """Return the pods of each kind of advisory, by name and the gravest kind first. A pod may have several kinds."""

    def noticed(kind: str, reason: Reason) -> dict[str, Diagnosis]:
        return {member.name: Diagnosis(reason, member.notices[kind]) for member in members if kind in member.notices}

    limited = {pod.metadata.name: found for pod in pods if (found := _imposed_cpu_limit(pool, pod))}
    return [
        _without_disk(pods) if pool.spec.disk else {},
        noticed("disk", Reason.DISK_UNHEALTHY),
        noticed("throttled", Reason.SIDECAR_THROTTLED) | limited,
        noticed("diskWriteRate", Reason.DISK_WRITES_LIMITED),
        noticed("checkpointsOff", Reason.CHECKPOINTS_OFF),
        noticed("rdmaUnused", Reason.RDMA_UNUSED),
    ]


def _without_disk(pods: list[Pod]) -> dict[str, Diagnosis]:
    return {
        pod.metadata.name: Diagnosis(Reason.DISK_NOT_INJECTED, f"no disk was injected. {cause} Then {RESTART}.")
        for pod in pods
        if (cause := pod.metadata.annotations.get(names.NO_DISK_ANNOTATION))
    }


def _imposed_cpu_limit(pool: KVPool, pod: Pod) -> Diagnosis | None:
    """One fetch can keep a core busy, so a lower limit is told of before any traffic. The user's own is not."""
    theirs = pool.spec.sidecar.resources
    enough = min(amount(CPU_LIMIT), amount(theirs.limits.get("cpu", CPU_LIMIT)))
    for container in pod.spec.init_containers:
        limit = container.resources.limits.get("cpu")
        if container.name != names.SIDECAR or limit is None or amount(limit) >= enough:
            continue
        if amount(limit) == amount(container.resources.requests.get("cpu", 0)) == amount(theirs.requests.get("cpu", 0)):
            continue  # in a Guaranteed pod, the user's request is also the limit
        return Diagnosis(
            Reason.SIDECAR_THROTTLED,
            f"the namespace's LimitRange or ResourceQuota has given the sidecar a CPU limit of {limit}, which "
            "throttles lookups and fetches. Set spec.sidecar.resources.limits.cpu to 1 or more, let those rules allow "
            f"it, and {RESTART}.",
        )
    return None
