"""The settings with which one pod joins a pool: the pool's spec, and the pod's annotations on top.

The webhook injects by them, and the status uses them again to say why a pod was passed over, or is out of date.
"""

import difflib
from typing import NamedTuple

from kvpool_common.api.hand_over import EXIT_SECONDS
from kvpool_common.api.sidecar_memory import DAEMON_BYTES
from kvpool_operator.injection.engines import likely_engines
from kvpool_operator.kube import names
from kvpool_operator.kube.models import Container, DiskSpec, KVPool, ObjectMeta, Pod, amount
from kvpool_operator.resources.containers import MOUNT_ROOT

_MIN_SIZE, _MAX_SIZE = "16Mi", "16Ti"  # as in the CRD
_SETTINGS = (names.CONTAINERS_ANNOTATION, names.SIZE_ANNOTATION, names.ROLE_ANNOTATION)
_SET_BY_KVPOOL = (names.INJECTED_ANNOTATION, names.NO_ROOM_ANNOTATION, names.NO_DISK_ANNOTATION)
_ROLES = ("prefill", "decode", "mixed")
_VOLUMES = {f"kvpool-{folder}" for folder in ("python", "run", "memory", "token", "tmp", "shell")}


class CannotJoin(Exception):
    """The message names the cause and the cure."""


class PodSettings(NamedTuple):
    pool: KVPool
    engines: list[str]
    size: int
    role: str  # empty where the engine is to work it out
    hand_over_seconds: int  # 0 is off
    disk: DiskSpec | None  # the pool's, unless the pod must do without


def has_sidecar(pod: Pod) -> bool:
    return {names.SIDECAR, names.INSTALLER} <= {container.name for container in pod.spec.init_containers}


def pod_settings(pod: Pod, pool: KVPool) -> PodSettings:
    """Raise CannotJoin if an annotation is wrong, or if the pod clashes with what injection would add."""
    annotations = {name: value.strip() for name, value in pod.metadata.annotations.items()}
    engines = _engines(pod, annotations.get(names.CONTAINERS_ANNOTATION, ""))
    size = _size(pool, annotations.get(names.SIZE_ANNOTATION, ""))
    if not has_sidecar(pod):
        _check_spelling(pod.metadata)
        _check_memory_limit(pool, size)
        _check_containers(pod, pool, engines)
        _check_volumes(pod, pool)
    return PodSettings(
        pool,
        engines=[engine.name for engine in engines],
        size=size,
        role=_role(annotations.get(names.ROLE_ANNOTATION, "")),
        hand_over_seconds=_hand_over_seconds(pod, pool),
        disk=pool.spec.disk,
    )


def _engines(pod: Pod, annotation: str) -> list[Container]:
    wanted = annotation.replace(",", " ").split()
    present = [container.name for container in pod.spec.containers]
    if unknown := [name for name in wanted if name not in present]:
        raise CannotJoin(
            f"The annotation {names.CONTAINERS_ANNOTATION} names {unknown[0][:63]!r}, which is not one of the pod's "
            f"containers. Choose from: {', '.join(present)}."
        )
    return [container for container in pod.spec.containers if container.name in wanted] or likely_engines(pod)


def _size(pool: KVPool, annotation: str) -> int:
    if not annotation:
        return int(amount(pool.spec.size))
    said = f"The annotation {names.SIZE_ANNOTATION} is {annotation[:63]!r}"
    try:
        size = int(amount(annotation))
    except (ValueError, ArithmeticError):
        size = 0
    if not amount(_MIN_SIZE) <= size <= amount(_MAX_SIZE):
        raise CannotJoin(f"{said}. Write a quantity from {_MIN_SIZE} to {_MAX_SIZE}, such as 64Gi.")
    if (page := pool.spec.huge_page_size) and size % amount(page):
        raise CannotJoin(f"{said}. Write a multiple of the pool's hugePageSize, {page}.")
    return size


def _role(annotation: str) -> str:
    if annotation and annotation.lower() not in _ROLES:
        raise CannotJoin(
            f"The annotation {names.ROLE_ANNOTATION} is {annotation[:63]!r}. Write one of: {', '.join(_ROLES)}."
        )
    return annotation.lower()


def _hand_over_seconds(pod: Pod, pool: KVPool) -> int:
    allowed = max(0, pod.spec.termination_grace_period_seconds - EXIT_SECONDS)
    wanted = pool.spec.hand_over_seconds
    return allowed if wanted is None else min(wanted, allowed)


def _check_spelling(metadata: ObjectMeta) -> None:
    """To pass over such a key could hand the pool to the wrong container. Some tools copy each key to both places."""
    for key, value in metadata.annotations.items():
        if key == names.POOL_LABEL and value != metadata.labels.get(key):
            raise CannotJoin(f"The annotation {key} has no effect, and the label names another pool. Remove it.")
        if _is_ours(key) and key not in (*_SETTINGS, *_SET_BY_KVPOOL, names.POOL_LABEL):
            [closest] = difflib.get_close_matches(key.lower(), _SETTINGS, n=1, cutoff=0)
            raise CannotJoin(f"kvpool has no annotation {key[:63]}. Write {closest}, or remove it.")
    for key in metadata.labels:
        is_selector = key == names.ROLE_ANNOTATION  # a Service may well choose its pods by that
        if key.lower() in _SETTINGS and key.lower() not in metadata.annotations and not is_selector:
            raise CannotJoin(f"The label {key} has no effect. Write it as the annotation {key.lower()}.")


def _is_ours(key: str) -> bool:
    return key.lower().startswith("kvpool.io/")


def least_memory(pool: KVPool, size: int) -> int:
    """A sidecar with no disk needs more than this. The CRD has the same rule."""
    return DAEMON_BYTES + (0 if pool.spec.huge_page_size else size)


def _check_memory_limit(pool: KVPool, size: int) -> None:
    limit = pool.spec.sidecar.resources.limits.get("memory")
    needed = least_memory(pool, size)
    if limit is not None and amount(limit) <= needed:
        raise CannotJoin(
            f"With a pool of {size >> 20}Mi the sidecar needs over {needed >> 20}Mi of memory, but "
            f"spec.sidecar.resources limits it to {limit}. Remove that limit, and kvpool computes one."
        )


def _check_containers(pod: Pod, pool: KVPool, engines: list[Container]) -> None:
    """Injecting despite a clash would get the pod refused, or take a port from its engine."""
    ours = pool.spec.sidecar.ports
    for container in pod.spec.all_containers:
        if container.name in (names.SIDECAR, names.INSTALLER) or container.name.startswith(names.PATH_RECORDER):
            raise CannotJoin(f"The pod has a container of its own named {container.name}. Rename it.")
        for port in container.ports:
            if port.container_port in ours:
                raise CannotJoin(
                    f"Container {container.name} uses port {port.container_port}, and the sidecar needs {ours[0]} to "
                    f"{ours[-1]}. Set the pool's spec.sidecar.port to the first of ten free ports."
                )
    for engine in engines:
        if any(f"{mount.mount_path}/".startswith(f"{MOUNT_ROOT}/") for mount in engine.volume_mounts):
            raise CannotJoin(f"Container {engine.name} mounts a volume at or under {MOUNT_ROOT}. Move it.")


def _check_volumes(pod: Pod, pool: KVPool) -> None:
    page = pool.spec.huge_page_size
    theirs = {
        name for each in pod.spec.all_containers for name in each.resources.limits if name.startswith("hugepages-")
    }
    for volume in pod.spec.volumes:
        if volume.name in _VOLUMES:
            raise CannotJoin(f"The pod has a volume of its own named {volume.name}. Rename it.")
        if page and volume.empty_dir.medium == "HugePages" and theirs - {f"hugepages-{page}"}:
            raise CannotJoin(
                f"Volume {volume.name} names no page size, and the pool's {page} pages would be the pod's second. "
                "Write its medium as HugePages-SIZE."
            )
