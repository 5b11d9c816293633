"""Add the sidecar to a pod, and the plugin to its engines. Commands and images are never changed.

The pod gains init containers in this order: the installer, which copies the plugin to a shared volume; one for each
engine whose PYTHONPATH must be read from its image; and the sidecar, as a native one. Each engine gains the plugin's
folder on its PYTHONPATH, the sidecar's socket, and the pool's settings as variables.
"""

import copy

import msgspec

from kvpool_operator.injection import image_path, mesh, sidecar_resources, sidecar_spec
from kvpool_operator.injection.pod_settings import PodSettings, has_sidecar, pod_settings
from kvpool_operator.injection.stamp import stamp
from kvpool_operator.kube import names
from kvpool_operator.kube.models import NO_RULES, Image, Json, KVPool, NamespaceRules, Pod, exact
from kvpool_operator.resources.containers import PYTHON_FOLDER, mount

# Any other emptyDir or hostPath keeps the cluster autoscaler from ever removing the pod's node.
_EVICTABLE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


def injected(
    manifest: Json,
    pool: KVPool,
    image: Image,
    metaserver_ip: str | None = None,
    namespace_annotations: dict[str, str] | None = None,
    rules: NamespaceRules = NO_RULES,
    no_disk: str = "",
) -> Json:
    """Return the pod as it should run, or raise CannotJoin or NoRoom. One that has the sidecar is returned as it is.

    `no_disk` says why the pod must do without its pool's disk, if it must.
    """
    pod = msgspec.convert(manifest, Pod)
    if has_sidecar(pod):
        return manifest
    settings = pod_settings(pod, pool)
    if no_disk:
        settings = settings._replace(disk=None)
    resources = sidecar_resources.resources(pod, settings, rules)
    manifest = copy.deepcopy(manifest)
    spec = manifest["spec"]

    installer = sidecar_spec.installer(pod, settings, image, resources.of_installer)
    spec.setdefault("initContainers", []).append(installer)
    engines = [container for container in spec["containers"] if container["name"] in settings.engines]
    for number, engine in enumerate(engines):
        if not _extend(engine.setdefault("env", []), "PYTHONPATH", PYTHON_FOLDER, separator=":"):
            recorder, file = image_path.recorder(
                engine, number, pod_user=pod.spec.security_context.run_as_user, resources=resources.of_installer
            )
            spec["initContainers"].append(recorder)
            _set_python_path(engine, image_path_file=file)
        _connect_engine(engine, settings)
    spec["initContainers"].append(sidecar_spec.sidecar(pod, settings, image, resources.of_sidecar, metaserver_ip))
    volumes = sidecar_spec.volumes(settings)
    spec.setdefault("volumes", []).extend(volumes)
    scratch = [volume["name"] for volume in volumes if "emptyDir" in volume or "hostPath" in volume]
    for secret in pool.spec.sidecar.image_pull_secrets:
        if secret not in spec.setdefault("imagePullSecrets", []):
            spec["imagePullSecrets"].append(secret)
    _grow_pod_resources(spec.get("resources", {}), resources.of_sidecar)
    annotations = manifest["metadata"].setdefault("annotations", {})
    annotations |= mesh.exclusions(pool, annotations, namespace_annotations or {})
    annotations[names.INJECTED_ANNOTATION] = stamp(settings)
    for name in (names.NO_ROOM_ANNOTATION, names.NO_DISK_ANNOTATION):  # in a copy of another pod
        annotations.pop(name, None)
    if no_disk:
        annotations[names.NO_DISK_ANNOTATION] = no_disk  # for the status, which could not work it out later
    annotations[_EVICTABLE_VOLUMES] = ",".join(filter(None, [annotations.get(_EVICTABLE_VOLUMES), *scratch]))
    return manifest


def _grow_pod_resources(pod_resources: Json, ours: Json) -> None:
    """A pod with a budget of its own is refused if its containers ask for more."""
    for side in ("requests", "limits"):
        amounts, added = pod_resources.get(side, {}), ours["requests"] | ours[side]
        for name in amounts.keys() & added.keys():
            amounts[name] = f"{exact(amounts[name]) + exact(added[name]):f}"


def _set_python_path(container: Json, *, image_path_file: str) -> None:
    # What envFrom holds is unseen here. The kubelet fills it in, or else leaves a path that does not exist.
    unseen = ":$(PYTHONPATH)" if container.get("envFrom") else ""
    container["env"].append({"name": "PYTHONPATH", "value": PYTHON_FOLDER + unseen})
    container["env"].append({"name": image_path.FILE_VARIABLE, "value": image_path_file})


def _connect_engine(container: Json, settings: PodSettings) -> None:
    container.setdefault("volumeMounts", []).extend([mount("python", read_only=True), mount("run")])
    env: list[Json] = container["env"]
    # An allowlist: to create it, or to extend one that may turn out to be unset, would turn other plugins off.
    sources = [
        source for each in env if each["name"] == "VLLM_PLUGINS" for source in each.get("valueFrom", {}).values()
    ]
    if not any(source.get("optional") for source in sources):
        _extend(env, "VLLM_PLUGINS", "kvpool", separator=",")

    spec = settings.pool.spec
    variables = {
        "KVPOOL_SOCKET": sidecar_spec.SOCKET,
        "KVPOOL_SIDECAR_USER": "any",  # only the sidecar and the engines mount the socket's folder
        "KVPOOL_ROLE": settings.role,
        "KVPOOL_SALT": str(spec.salt).replace("$", "$$"),  # or the kubelet would expand $(NAME) in it
        "KVPOOL_DECODE_CHECKPOINTS": str(spec.decode_checkpoints or ""),
    }
    ours = {name: value for name, value in variables.items() if value}
    env[:] = [variable for variable in env if variable["name"] not in ours]
    env.extend({"name": name, "value": value} for name, value in ours.items())


def _extend(env: list[Json], name: str, item: str, *, separator: str) -> bool:
    """Put `item` at the head of the list in a variable. Return whether the container has that variable."""
    places = [place for place, variable in enumerate(env) if variable["name"] == name]
    if not places:
        return False
    theirs = env[places[-1]]  # of two with one name, the last counts
    if "valueFrom" in theirs:
        theirs["name"] = f"KVPOOL_ORIGINAL_{name}"
        env.insert(places[-1] + 1, {"name": name, "value": f"{item}{separator}$({theirs['name']})"})
    elif item not in (value := theirs.get("value", "")).split(separator):
        theirs["value"] = f"{item}{separator}{value}" if value else item
    return True
