"""Find out whether a pool's disk would get a pod refused, evicted, or kept from starting. No I/O and no clock.

Such a pod gets its sidecar without the disk.
"""

from decimal import Decimal

import msgspec

from kvpool_common.api.sidecar_memory import memory_for_disk
from kvpool_operator.injection import disk
from kvpool_operator.injection.pod_settings import PodSettings, least_memory
from kvpool_operator.kube import names
from kvpool_operator.kube.models import Claim, DiskSpec, NamespaceRules, ObjectMeta, Pod, amount, exact
from kvpool_operator.resources.bounds import written
from kvpool_operator.resources.fitting import SCRATCH_SPACE

BINDING_SECONDS = 60  # a new claim may wait for the next round of the controller that binds it

_ENFORCED_LEVEL = "pod-security.kubernetes.io/enforce"
_RESTRICTED_SOURCES = ("emptyDir", "persistentVolumeClaim", "ephemeral", "csi")


class NoDisk(Exception):
    """The message names the cause and the cure."""


def check_pod(pod: Pod, settings: PodSettings, spec: DiskSpec) -> None:
    for volume in pod.spec.volumes:
        if volume.name == names.DISK_VOLUME:
            raise NoDisk(f"The pod has a volume of its own named {volume.name}. Rename it.")
        # The kubelet may wait for ever for the second of two volumes with one claim.
        if volume.persistent_volume_claim.claim_name == spec.claim_name:
            raise NoDisk(
                f"The pod's volume {volume.name} already has the claim {spec.claim_name}. Give the disk its own."
            )
    needed = {
        "memory": least_memory(settings.pool, settings.size) + memory_for_disk(disk.size(spec)),
        SCRATCH_SPACE: max(disk.scratch_space(pod, spec).values(), default=0),
    }
    for name, limit in settings.pool.spec.sidecar.resources.limits.items():
        if amount(limit) < needed.get(name, 0):
            raise NoDisk(
                f"With the disk the sidecar needs over {needed[name] >> 20}Mi of {name}, but spec.sidecar.resources "
                f"limits it to {limit}. Remove that limit, and kvpool computes what it needs."
            )


def check_pod_security(spec: DiskSpec, namespace: ObjectMeta) -> None:
    level = namespace.labels.get(_ENFORCED_LEVEL)
    forbidden = spec.source not in _RESTRICTED_SOURCES if level == "restricted" else spec.source == "hostPath"
    if forbidden and level in ("baseline", "restricted"):
        raise NoDisk(
            f"Namespace {namespace.name} enforces the Pod Security level {level}, which forbids {spec.source} volumes. "
            "Put the disk behind a PersistentVolume, and name its claim in spec.disk.volume."
        )


def check_claim(name: str, claim: Claim | None, *, now: float) -> None:
    if claim is None or claim.metadata.deletion_timestamp:
        raise NoDisk(f"The PersistentVolumeClaim {name} does not exist, or is being deleted. Create it.")
    if claim.spec.volume_mode == "Block":
        raise NoDisk(f"The PersistentVolumeClaim {name} is a raw block device. Use one with a file system.")
    if "ReadWriteOncePod" in claim.spec.access_modes:
        raise NoDisk(
            f"The PersistentVolumeClaim {name} is ReadWriteOncePod, so a second pod would stay Pending. Use one that "
            "pods can share, or an ephemeral volume."
        )
    # One with a storage class may be waiting for its first pod.
    overdue = not claim.spec.storage_class_name and now - claim.metadata.created > BINDING_SECONDS
    if claim.status.phase == "Lost" or (claim.status.phase == "Pending" and overdue):
        raise NoDisk(f"The PersistentVolumeClaim {name} is {claim.status.phase}. Give it a PersistentVolume.")


def check_room_for_claim(spec: DiskSpec, rules: NamespaceRules) -> None:
    """An ephemeral volume's claim is made after its pod, which stays Pending if a rule refuses that claim."""
    if spec.source != "ephemeral":
        return
    claim = msgspec.convert(spec.volume["ephemeral"]["volumeClaimTemplate"], Claim).spec
    storage = exact(claim.resources.requests["storage"])
    for limit_range in rules.limit_ranges:
        for item in limit_range.spec.limits or []:
            least, most = exact(item.min.get("storage", 0)), exact(item.max.get("storage", int(storage) + 1))
            if item.type == "PersistentVolumeClaim" and not least <= storage <= most:
                raise NoDisk(
                    f"LimitRange {limit_range.metadata.name} forbids a claim of {written('storage', storage)}. Change "
                    "it, or the request in spec.disk.volume."
                )
    takes = {"requests.storage": storage, "persistentvolumeclaims": Decimal(1)}
    takes |= {f"{claim.storage_class_name}.storageclass.storage.k8s.io/{key}": taken for key, taken in takes.items()}
    takes["count/persistentvolumeclaims"] = Decimal(1)
    for quota in rules.quotas:
        for key, hard in quota.spec.hard.items():
            if key in takes and exact(quota.status.used.get(key, 0)) + takes[key] > exact(hard):
                raise NoDisk(f"ResourceQuota {quota.metadata.name} has too little {key} left for the claim. Raise it.")
