"""Keep the PYTHONPATH of an engine's image, which the one that kvpool puts in the pod would hide.

A webhook cannot see an image's variables; only a container of that image can. So an init container of the engine's
image writes the value to a file, and `engine_startup` puts it back in each of the engine's Python processes.

That init container must not fail, and the image may have no shell. So it runs the shell of kvpool's own image, which
the installer copies along with its loader and libraries.
"""

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Json
from kvpool_operator.resources import containers
from kvpool_operator.resources.containers import MOUNT_ROOT, PYTHON_FOLDER, mount

FILE_VARIABLE = "KVPOOL_IMAGE_PATH_FILE"  # `engine_startup` reads it

_SHELL_FOLDER = f"{MOUNT_ROOT}/shell"

# In memory, since a node may forbid running programs from the disk behind its other emptyDirs.
SHELL_VOLUME = {"name": "kvpool-shell", "emptyDir": {"medium": "Memory"}}
# Given to the installer as a command, so that it works with whichever release spec.sidecar.image names.
COPY_SHELL = f"cd {_SHELL_FOLDER}; cp -fL /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') .; ln -sf ld-*.so.* loader"


def recorder(engine: Json, number: int, *, pod_user: int | None, resources: Json) -> tuple[Json, str]:
    """Return the init container for one engine, and the file that it writes."""
    file = f"{PYTHON_FOLDER}/image-path-{number}"
    # The image's own user may be root. A user that the pod names is one that the cluster's policy accepts.
    user = engine.get("securityContext", {}).get("runAsUser") or pod_user or containers.IMAGE_USER
    shell = [f"{_SHELL_FOLDER}/loader", "--library-path", _SHELL_FOLDER, f"{_SHELL_FOLDER}/sh"]
    container: Json = {
        "name": f"{names.PATH_RECORDER}{number}",
        # The engine's envFrom wins over its image, here as there.
        **{field: engine[field] for field in ("image", "imagePullPolicy", "envFrom") if field in engine},
        "command": [*shell, "-c", f'umask 022; printf %s "$PYTHONPATH" >{file}'],
        "workingDir": "/",  # the image's may be closed to this user
        "env": [
            {"name": "LD_PRELOAD", "value": ""},  # the image's libraries do not fit this loader
            {"name": "LD_AUDIT", "value": ""},
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},  # CUDA images ask for all of the node's GPUs
        ],
        "resources": resources,
        "securityContext": containers.restricted() | {"runAsUser": user},
        "volumeMounts": [mount("python"), mount("shell", read_only=True)],
    }
    return container, file
