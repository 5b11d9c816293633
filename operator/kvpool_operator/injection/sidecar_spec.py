"""The containers of kvpool's own image, and the volumes, that a pod gains."""

from kvpool_common.address import Address
from kvpool_operator.injection import disk, image_path
from kvpool_operator.injection.pod_settings import PodSettings
from kvpool_operator.kube import names
from kvpool_operator.kube.models import Image, Json, Pod
from kvpool_operator.resources import containers
from kvpool_operator.resources.containers import IMAGE_USER, MOUNT_ROOT, PYTHON_FOLDER, mount

SOCKET = f"{MOUNT_ROOT}/run/kvpool.sock"
_MEMORY_FOLDER = f"{MOUNT_ROOT}/memory"
_LEAVE_FILE = f"{MOUNT_ROOT}/tmp/leave"  # in a volume that only the sidecar mounts


def volumes(settings: PodSettings) -> list[Json]:
    page = settings.pool.spec.huge_page_size
    return [
        {"name": "kvpool-python", "emptyDir": {}},
        {"name": "kvpool-run", "emptyDir": {}},
        {"name": "kvpool-tmp", "emptyDir": {}},
        {"name": "kvpool-memory", "emptyDir": {"medium": f"HugePages-{page}" if page else "Memory"}},
        image_path.SHELL_VOLUME,
        containers.token_volume(settings.pool, optional=True),  # a pod must start even if its pool is gone
        *([disk.volume(settings.disk)] if settings.disk else []),
    ]


def sidecar(pod: Pod, settings: PodSettings, image: Image, resources: Json, metaserver_ip: str | None) -> Json:
    """It has no probe: a sidecar that is not ready would take a healthy engine out of its Service."""
    pool = settings.pool
    admin, grpc, *nixl = pool.spec.sidecar.ports
    metaservers = [metaserver_ip] if metaserver_ip else []
    metaservers.append(f"{pool.metaserver_name}.{pool.metadata.namespace}.svc")
    env: list[Json] = [
        {"name": "KVPOOL_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "KVPOOL_ADVERTISE", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "UCX_TCP_PORT_RANGE", "value": f"{nixl[0]}-{nixl[-1]}"},
        {"name": "TMPDIR", "value": f"{MOUNT_ROOT}/tmp"},
        # Variables, which an earlier release in spec.sidecar.image ignores, where it would refuse a flag.
        {"name": "KVPOOL_DUAL_STACK", "value": "true"},
        {"name": "KVPOOL_OPEN_SOCKET", "value": "true"},  # an engine may run as any user; only engines mount it
        {"name": "KVPOOL_HAND_OVER_SECONDS", "value": str(settings.hand_over_seconds)},
        {"name": "KVPOOL_LEAVE_FILE", "value": _LEAVE_FILE},
        *(disk.variables(settings.disk) if settings.disk else []),
        *pool.spec.sidecar.env,
    ]
    mounts = [mount("run"), mount("tmp"), mount("memory"), mount("token", read_only=True)]
    return {
        "name": names.SIDECAR,
        **_image(settings, image),
        "restartPolicy": "Always",
        "args": [
            "sidecar",
            f"--size={settings.size}",
            f"--pool-dir={_MEMORY_FOLDER}",
            f"--socket={SOCKET}",
            *containers.daemon_flags(admin=admin, grpc=grpc),
            "--metaserver=" + ",".join(str(Address(host, names.METASERVER_GRPC_PORT)) for host in metaservers),
            *([f"--role={settings.role}"] if settings.role else []),
            "--keep-trying",
        ],
        "env": list({variable["name"]: variable for variable in env}.values()),
        # This hook runs at the pod's deletion, but SIGTERM comes only once the engines have ended.
        "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", f": >{_LEAVE_FILE}"]}}},
        # On the host's network a declared port is a host port, which could leave the pod with no node to run on.
        "ports": [] if pod.spec.host_network else containers.daemon_ports(admin=admin, grpc=grpc),
        "resources": resources,
        "securityContext": _security_context(pod, pool.spec.sidecar.security_context),
        "volumeMounts": [*mounts, disk.MOUNT] if settings.disk else mounts,
    }


def installer(pod: Pod, settings: PodSettings, image: Image, resources: Json) -> Json:
    """An ordinary init container, so the plugin is in place before any engine starts."""
    return {
        "name": names.INSTALLER,
        **_image(settings, image),
        "command": ["sh", "-ec", f"python -m kvpool_operator.install {PYTHON_FOLDER}; {image_path.COPY_SHELL}"],
        "resources": resources,
        "securityContext": _security_context(pod, {}),
        "volumeMounts": [mount("python"), mount("shell")],
    }


def _image(settings: PodSettings, image: Image) -> Json:
    return {"image": settings.pool.spec.sidecar.image or image.name, "imagePullPolicy": image.pull_policy}


def _security_context(pod: Pod, theirs: Json) -> Json:
    """Ours gives way wherever Kubernetes would refuse it beside the user's."""
    context = containers.restricted()
    if pod.spec.security_context.run_as_user == 0:
        context["runAsUser"] = IMAGE_USER
    if theirs.get("runAsUser") == 0:
        context["runAsNonRoot"] = False
    if theirs.get("privileged") or "CAP_SYS_ADMIN" in theirs.get("capabilities", {}).get("add", []):
        del context["allowPrivilegeEscalation"]
    return context | theirs | {"capabilities": context["capabilities"] | theirs.get("capabilities", {})}
