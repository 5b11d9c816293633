"""What a pool's disk adds to a pod: a volume that only the sidecar mounts, its variables, and ephemeral storage."""

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Container, DiskSpec, Json, Pod, amount
from kvpool_operator.resources.containers import mount
from kvpool_operator.resources.fitting import SCRATCH_BYTES, SCRATCH_SPACE

MOUNT = mount("disk")

_ENDS_WITH_THE_POD = ("emptyDir", "ephemeral")


def volume(spec: DiskSpec) -> Json:
    return {"name": names.DISK_VOLUME} | spec.volume


def size(spec: DiskSpec) -> int:
    """What the sidecar may use. One byte over an emptyDir's sizeLimit gets the pod evicted, so it stays clear of it."""
    wanted = int(amount(spec.size))
    if limit := int(amount(spec.volume.get("emptyDir", {}).get("sizeLimit", 0))):
        return min(wanted, limit - _overhead(wanted))
    return wanted


def variables(spec: DiskSpec) -> list[Json]:
    values = {"KVPOOL_DISK_DIR": MOUNT["mountPath"], "KVPOOL_DISK_SIZE": str(size(spec))}
    if spec.write_rate:
        values["KVPOOL_DISK_WRITE_RATE"] = str(int(amount(spec.write_rate)))
    if spec.source in _ENDS_WITH_THE_POD:
        values["KVPOOL_DISK_EPHEMERAL"] = "true"
    return [{"name": name, "value": value} for name, value in values.items()]


def scratch_space(pod: Pod, spec: DiskSpec | None) -> dict[str, int]:
    """Return the bytes of ephemeral storage that the sidecar needs, under "requests" and "limits" if it does.

    The kubelet counts an emptyDir against the whole pod, whose limit is the sum of those that its containers state. So
    the sidecar must state one if any other container does, and must not otherwise: it would cap the engine too.
    """
    if spec is None or spec.source != "emptyDir":
        return {}
    request = size(spec) + _overhead(size(spec)) + int(amount(SCRATCH_BYTES))  # and the logs, and the plugin
    if not any(SCRATCH_SPACE in each.resources.limits for each in pod.spec.all_containers):
        return {"requests": request}
    # An init container's limit is the pod's if it is above that sum, and the engines keep the room that it gave them.
    once = [_limit(each) for each in pod.spec.init_containers if each.restart_policy != "Always"]
    lent = max(once, default=0) - sum(map(_limit, pod.spec.containers))
    return {"requests": request, "limits": request + max(lent, 0)}


def _limit(container: Container) -> int:
    return int(amount(container.resources.limits.get(SCRATCH_SPACE, 0)))


def _overhead(count: int) -> int:
    """What a file system may take beside files of so many bytes, for their folders and extents."""
    return (1 << 20) + count // 1024
