"""Record on a pod the settings that it started with, as a short digest of each that takes a restart to change.

Invariant: a digest depends on what the user has set, and never on the operator's release. Pods outlive operators.
"""

import hashlib

import msgspec

from kvpool_operator.injection.pod_settings import PodSettings
from kvpool_operator.kube.models import DiskSpec, Json, SidecarSpec, amount

# The digest of `spec.sidecar` always covers these fields, and any other only once it is set. Never add to them.
_ALWAYS: Json = {"port": 7470, "image": "", "imagePullSecrets": [], "env": [], "securityContext": {}}
_ALWAYS_IN_RESOURCES: Json = {"requests": {}, "limits": {}}


def stamp(settings: PodSettings) -> str:
    digests = _digests(settings)
    if settings.pool.spec.disk is None:  # what a stamp leaves out counts as unset
        del digests["disk"]
    return ",".join(f"{name}={digest}" for name, digest in digests.items())


def changed_since(settings: PodSettings, stamped: str) -> list[str]:
    """Name the settings that differ from those with which the pod was injected."""
    then = {name: digest for name, _, digest in (entry.partition("=") for entry in stamped.split(","))}
    # A setting that is newer than the pod counts as unset there.
    return [name for name, digest in _digests(settings).items() if digest != then.get(name, _digest(None))]


def _digests(settings: PodSettings) -> dict[str, str]:
    spec = settings.pool.spec
    values = {
        "size": settings.size,
        "hugePageSize": spec.huge_page_size,
        "decodeCheckpoints": spec.decode_checkpoints,
        "salt": str(spec.salt),
        "sidecar": _sidecar(spec.sidecar),
        "role": settings.role,
        "handOverSeconds": spec.hand_over_seconds,
        "disk": _disk(spec.disk) if spec.disk else None,  # the pool's, also for a pod that had to do without
    }
    return {name: _digest(value) for name, value in values.items()}


def _disk(spec: DiskSpec) -> Json:
    return {"size": int(amount(spec.size)), "volume": spec.volume, "writeRate": int(amount(spec.write_rate or 0))}


def _sidecar(spec: SidecarSpec) -> Json:
    chosen = chosen_fields(spec)
    return _ALWAYS | chosen | {"resources": _ALWAYS_IN_RESOURCES | chosen.get("resources", {})}


def chosen_fields(struct: msgspec.Struct) -> Json:
    """Return those that differ from their defaults, at any depth."""
    usual, chosen = type(struct)(), {}
    for field in msgspec.structs.fields(struct):
        if (value := getattr(struct, field.name)) != getattr(usual, field.name):
            chosen[field.encode_name] = chosen_fields(value) if isinstance(value, msgspec.Struct) else value
    return chosen


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:8]
