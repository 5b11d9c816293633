"""What the metaserver's container and the injected ones have in common."""

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Json, KVPool, ResourceRequirements, amount

MOUNT_ROOT = "/kvpool"
PYTHON_FOLDER = f"{MOUNT_ROOT}/python"
IMAGE_USER = 65532
_TOKEN_FLAG = f"--token-file={MOUNT_ROOT}/token/token"


def restricted() -> Json:
    """A security context that meets the `restricted` Pod Security level."""
    return {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def mount(folder: str, *, read_only: bool = False) -> Json:
    """The volume kvpool-FOLDER, at /kvpool/FOLDER."""
    return {"name": f"kvpool-{folder}", "mountPath": f"{MOUNT_ROOT}/{folder}", "readOnly": read_only}


def token_volume(pool: KVPool, *, optional: bool) -> Json:
    return {"name": "kvpool-token", "secret": {"secretName": pool.token_name, "optional": optional}}


def daemon_flags(*, admin: int, grpc: int) -> list[str]:
    return [f"--admin=0.0.0.0:{admin}", f"--listen=0.0.0.0:{grpc}", _TOKEN_FLAG]


def daemon_ports(*, admin: int, grpc: int) -> list[Json]:
    return [
        {"name": names.ADMIN_PORT_NAME, "containerPort": admin},
        {"name": names.GRPC_PORT_NAME, "containerPort": grpc},
    ]


def overridden(ours: ResourceRequirements, theirs: ResourceRequirements) -> Json:
    """Lay the user's resources over ours. Where that would put a request above its limit, our half gives way."""
    requests, limits = ours.requests | theirs.requests, ours.limits | theirs.limits
    for name in requests.keys() & limits.keys():
        if amount(requests[name]) > amount(limits[name]):
            requests[name] = limits[name] = theirs.limits.get(name, requests[name])
    # Kubernetes refuses hugepages and devices unless request and limit are equal.
    for name in (theirs.requests.keys() | theirs.limits.keys()) - {"cpu", "memory", "ephemeral-storage"}:
        requests[name] = limits[name] = (theirs.requests | theirs.limits)[name]
    return {"requests": requests, "limits": limits}
