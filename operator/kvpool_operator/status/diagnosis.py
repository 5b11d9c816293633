"""Find out, for each pod, the first thing that keeps it from sharing. No I/O and no clock.

The checks follow a pod's life: injection and scheduling, the sidecar's memory, the spec that it started with, and its
engine. A later fault is often only the result of an earlier one, so a pod gets one diagnosis. The pods that pass every
check are then compared with those of their own release of vLLM.
"""

import re
from collections import Counter
from typing import NamedTuple

from kvpool_common.api.status import MemberStatus
from kvpool_common.api.upgrades import is_outdated, meant_to_share, newest_format
from kvpool_operator.injection.pod_settings import CannotJoin, has_sidecar, pod_settings
from kvpool_operator.injection.stamp import changed_since
from kvpool_operator.kube import names
from kvpool_operator.kube.models import KVPool, Pod
from kvpool_operator.resources.fitting import SCRATCH_SPACE
from kvpool_operator.status.conditions import Reason

# A pod with no probe is Ready at once, however long its model takes to load.
UNPROBED_START_SECONDS = 600
# A sidecar that was killed for memory runs again at once. Without this, the condition would hardly ever show it.
OOM_SHOWN_SECONDS = 600
RESTART = "restart the workload (kubectl rollout restart)"
_KILLED = 128 + 9  # the exit code
_FAILS_TO_RUN = ("RunContainer", "CrashLoop")
_STUCK = ("ErrImage", "ImagePull", "InvalidImageName", "CreateContainer", *_FAILS_TO_RUN)
_NOTICES = {
    "stoodDown": Reason.PLUGIN_STOOD_DOWN,
    "engineRefused": Reason.ENGINE_REFUSED,
    "transport": Reason.TRANSPORT_UNAVAILABLE,
}


class Diagnosis(NamedTuple):
    """`text` gives cause and cure without the pod's name, so that pods with one fault are reported together."""

    reason: Reason
    text: str
    transient: bool = False  # also seen for a moment when something restarts, so it counts only if it lasts


STARTING = Diagnosis(Reason.PODS_STARTING, "not sharing yet.")
OUTDATED = Diagnosis(
    Reason.UPGRADE_IN_PROGRESS,
    f"started with an earlier kvpool, whose blocks newer pods do not use. To finish the upgrade, {RESTART}.",
)


def diagnose(pool: KVPool, pods: list[Pod], members: list[MemberStatus] | None, now: float) -> dict[str, Diagnosis]:
    """Return a diagnosis for each pod that does not share. `members` is None while the metaserver does not answer."""
    by_name = {member.name: member for member in members or []}
    diagnoses, attached = {}, []
    for pod in sorted(pods, key=lambda pod: (pod.metadata.created, pod.metadata.name)):
        member = by_name.get(pod.metadata.name)
        diagnosis = (
            _check_killed(pod, now) or _check_start(pool, pod) or _check_memory(member) or _check_spec(pool, pod)
        )
        if diagnosis is None:
            diagnosis = STARTING if members is None else _check_engine(pool, pod, member, now)
        if diagnosis:
            diagnoses[pod.metadata.name] = diagnosis
        elif member:
            attached.append(member)
    newest = newest_format(member.fingerprint_parts for member in attached)
    outdated = {member.name: OUTDATED for member in attached if is_outdated(member.fingerprint_parts, newest)}
    disagreeing = {name: each for group in meant_to_share(attached) for name, each in _disagreeing(group).items()}
    return outdated | _partly_off(attached) | _unreachable(pool, attached) | disagreeing | diagnoses


def _check_killed(pod: Pod, now: float) -> Diagnosis | None:
    for container in pod.status.init_container_statuses:
        end = container.state.terminated or container.last_state.terminated
        if container.name != names.SIDECAR or end is None:
            continue
        # A runtime may miss the kernel's notice. The sidecar has no probe, so little else sends it SIGKILL.
        if end.reason != "OOMKilled" and end.exit_code != _KILLED:
            continue
        if container.state.waiting.reason or (
            end.finished_at and now - end.finished_at.timestamp() < OOM_SHOWN_SECONDS
        ):
            return Diagnosis(
                Reason.SIDECAR_OUT_OF_MEMORY,
                "the sidecar was killed, as a rule for lack of memory. Raise spec.sidecar.resources.limits.memory, "
                f"and {RESTART}.",
            )
    return None


def _check_start(pool: KVPool, pod: Pod) -> Diagnosis | None:
    if not has_sidecar(pod):
        if no_room := pod.metadata.annotations.get(names.NO_ROOM_ANNOTATION):
            return Diagnosis(Reason.SIDECAR_NOT_INJECTED, f"no sidecar was injected. {no_room} Then {RESTART}.")
        try:
            pod_settings(pod, pool)
        except CannotJoin as error:
            return Diagnosis(Reason.SIDECAR_NOT_INJECTED, f"no sidecar was injected. {error}")
        return Diagnosis(
            Reason.SIDECAR_NOT_INJECTED,
            "no sidecar was injected, which happens if a pod is created before its label, its pool or the operator is "
            f"there. Put the label in the pod template, and {RESTART}.",
        )
    if (scheduled := pod.condition("PodScheduled")).status == "False":
        return _check_scheduling(pod, scheduled.message)
    # The kubelet mounts every volume before it makes the sandbox, and tells of a failure only in an Event.
    if _has_disk(pod) and pod.condition("PodReadyToStartContainers").status == "False":
        return Diagnosis(
            Reason.PODS_STARTING,
            f"not started yet. If that lasts, kubectl describe pod says whether {names.DISK_VOLUME}, which is "
            "spec.disk.volume, fails to mount.",
        )
    for container in pod.status.init_container_statuses:
        if container.name in (names.INSTALLER, names.SIDECAR) and container.state.waiting.reason.startswith(_STUCK):
            return Diagnosis(
                Reason.SIDECAR_NOT_STARTING,
                f"container {container.name} does not start; kubectl describe pod says why. Check the image, "
                f"imagePullSecrets, env and securityContext of spec.sidecar, and {RESTART}.",
            )
        # It runs the engine's image, so a failed pull is no fault of kvpool's.
        if container.name.startswith(names.PATH_RECORDER) and container.state.waiting.reason.startswith(_FAILS_TO_RUN):
            return Diagnosis(
                Reason.SIDECAR_NOT_STARTING,
                f"container {container.name} cannot read the PYTHONPATH of the engine's image. Set PYTHONPATH in the "
                "engine's env, to the image's value or to nothing, and that container is left out.",
            )
    return None


def _has_disk(pod: Pod) -> bool:
    return any(volume.name == names.DISK_VOLUME for volume in pod.spec.volumes)


def _check_scheduling(pod: Pod, message: str) -> Diagnosis:
    """The scheduler counts the nodes that lack each resource. The pool is to blame only if none is scarcer than its."""
    lacking = {name: int(nodes) for nodes, name in re.findall(r"(\d+) Insufficient ([\w./-]*\w)", message)}
    scarcest = sorted(name for name, nodes in lacking.items() if nodes == max(lacking.values()))
    for name in scarcest:
        if name.startswith("hugepages-"):
            return Diagnosis(
                Reason.INSUFFICIENT_HUGEPAGES,
                f"Pending, for lack of free {name} on {lacking[name]} node(s). Reserve more there; or lower spec.size, "
                f"or remove spec.hugePageSize, and {RESTART}.",
                transient=True,
            )
    # Before memory, which the index of too large a disk makes scarce as well.
    sidecar = next(each for each in pod.spec.init_containers if each.name == names.SIDECAR)
    if SCRATCH_SPACE in scarcest and _has_disk(pod) and SCRATCH_SPACE in sidecar.resources.requests:
        return Diagnosis(
            Reason.INSUFFICIENT_DISK,
            f"Pending, for lack of {SCRATCH_SPACE} for the disk's emptyDir on {lacking[SCRATCH_SPACE]} node(s). Lower "
            f"spec.disk.size or choose another spec.disk.volume, and {RESTART}.",
            transient=True,
        )
    if "memory" in scarcest:
        return Diagnosis(
            Reason.INSUFFICIENT_MEMORY,
            f"Pending, for lack of memory for engine and pool on {lacking['memory']} node(s). Add a node; or lower "
            f"spec.size and {RESTART}.",
            transient=True,
        )
    return Diagnosis(Reason.PODS_STARTING, f"Pending. The scheduler says: {message}")


def _check_memory(member: MemberStatus | None) -> Diagnosis | None:
    if member and "memory" in member.notices:
        return Diagnosis(Reason.SIDECAR_OUT_OF_MEMORY, member.notices["memory"])
    return None


def _check_spec(pool: KVPool, pod: Pod) -> Diagnosis | None:
    try:
        changed = changed_since(pod_settings(pod, pool), pod.metadata.annotations.get(names.INJECTED_ANNOTATION, ""))
    except CannotJoin as error:
        return Diagnosis(Reason.RESTART_NEEDED, f"a new pod would get no sidecar. {error} Then {RESTART}.")
    if changed:
        return Diagnosis(
            Reason.RESTART_NEEDED, f"started before a change of {', '.join(changed)}. To apply it, {RESTART}."
        )
    return None


def _check_engine(pool: KVPool, pod: Pod, member: MemberStatus | None, now: float) -> Diagnosis | None:
    ready = pod.condition("Ready")
    if member is None:
        return _not_joined(pool, pod) if ready.status == "True" else STARTING
    for kind, reason in _NOTICES.items():
        if kind in member.notices and not (reason is Reason.PLUGIN_STOOD_DOWN and _is_partly_off(member)):
            return Diagnosis(reason, member.notices[kind], transient=reason is Reason.TRANSPORT_UNAVAILABLE)
    if member.engines:
        return None
    engines = pod_settings(pod, pool).engines
    probed = any(each.readiness_probe or each.startup_probe for each in pod.spec.containers if each.name in engines)
    ready_for = now - ready.last_transition_time.timestamp() if ready.last_transition_time else 0
    if ready.status != "True" or not (probed or ready_for > UNPROBED_START_SECONDS):
        return STARTING
    return Diagnosis(
        Reason.ENGINE_NOT_ATTACHED,
        "Ready, but no engine has attached to the sidecar. Check that its command keeps the PYTHONPATH that it is "
        "given, that a VLLM_PLUGINS from the image or envFrom lists kvpool, and that "
        f"{names.CONTAINERS_ANNOTATION} names the engine. If the pod has no engine, remove the label.",
        transient=True,
    )


def _not_joined(pool: KVPool, pod: Pod) -> Diagnosis:
    text = (
        f"the metaserver does not hear from the sidecar; kubectl logs -c {names.SIDECAR} says why. Allow TCP port "
        f"{names.METASERVER_GRPC_PORT} to {pool.metaserver_name}."
    )
    if pod.spec.lacks_cluster_dns:
        text += f" Without cluster DNS a pod keeps that Service's first IP address: if the Service is newer, {RESTART}."
    if pod.spec.host_network:
        text += " On the host's network, pods of one node need pools with different spec.sidecar.port."
    return Diagnosis(Reason.SIDECAR_NOT_JOINED, text, transient=True)


def _is_partly_off(member: MemberStatus) -> bool:
    """The count alone does not tell: a sidecar that names no ranks also counts an engine that has stood down."""
    return bool(member.engines) and member.notices.get("stoodDown", "").startswith("Data parallel rank")


def _partly_off(attached: list[MemberStatus]) -> dict[str, Diagnosis]:
    text = "some engines use the pool, but not all."
    return {
        member.name: Diagnosis(Reason.PLUGIN_STOOD_DOWN, f"{text} {member.notices['stoodDown']}")
        for member in attached
        if _is_partly_off(member)
    }


def _disagreeing(members: list[MemberStatus]) -> dict[str, Diagnosis]:
    """Compare each member with the largest group; of equal groups, with the one that has the oldest pod."""

    def kind(member: MemberStatus) -> tuple[str, str | None]:
        return member.fingerprint, member.fingerprint_parts.get("hashing")

    sizes = Counter(map(kind, members))
    usual = max(members, key=lambda member: sizes[kind(member)], default=None)
    return {member.name: _difference(member, usual) for member in members if usual and kind(member) != kind(usual)}


def _difference(member: MemberStatus, usual: MemberStatus) -> Diagnosis:
    ours, theirs = member.fingerprint_parts, usual.fingerprint_parts
    differing = {
        part: f"{part} is {ours.get(part, 'unset')!r}, not {theirs.get(part, 'unset')!r}"
        for part in sorted(ours.keys() | theirs.keys())
        if ours.get(part) != theirs.get(part)
    }
    if "hashing" in differing:
        return Diagnosis(
            Reason.HASH_SETTINGS_DIFFER,
            f"{differing['hashing']} as on {usual.name}, so they share nothing. Give all engines the same "
            "--prefix-caching-hash-algo and PYTHONHASHSEED, or leave out both.",
        )
    what = (
        "; ".join(list(differing.values())[:3]) or f"fingerprint is {member.fingerprint!r}, not {usual.fingerprint!r}"
    )
    return Diagnosis(
        Reason.FINGERPRINTS_DIFFER,
        f"{what} as on {usual.name}, so they share nothing. Start the engines alike, or give each kind its own pool.",
    )


def _unreachable(pool: KVPool, members: list[MemberStatus]) -> dict[str, Diagnosis]:
    _, grpc, *nixl = pool.spec.sidecar.ports
    present = {member.name for member in members}
    return {
        peer: Diagnosis(
            Reason.PEER_UNREACHABLE,
            f"{member.name} cannot fetch from there. Allow TCP ports {grpc} to {nixl[-1]} between the pool's pods, "
            "in NetworkPolicies and past any service mesh.",
            transient=True,
        )
        for member in reversed(members)
        for peer in member.unreachable_peers
        if peer in present
    }
