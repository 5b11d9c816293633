"""An engine keeps its image's PYTHONPATH. The injected commands run here, with a folder in place of /kvpool."""

import json
import os
import subprocess
import sys

import pytest

from kvpool_operator.injection.inject import injected
from kvpool_operator.status.diagnosis import diagnose
from tests.unit.operator.builders import IMAGE, NOW, engine, manifest, pod, pool

REPORT = """
import json, os, subprocess, sys
child = subprocess.check_output([sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"])
print(json.dumps([sys.path, json.loads(child), os.environ["PYTHONPATH"], os.environ.get("IMAGES_OWN_RAN")]))
"""


def inject(*containers, **spec):
    return injected(manifest(*containers, **spec), pool(), IMAGE)["spec"]


@pytest.fixture
def start(tmp_path):
    """Run a pod's init containers and then its engine, whose image sets these variables."""

    def run(container, command, image_variables):
        own = {each["name"]: each["value"].replace("/kvpool/", f"{tmp_path}/") for each in container.get("env", [])}
        command = [word.replace("/kvpool/", f"{tmp_path}/") for word in command]
        ran = subprocess.run(command, env=image_variables | own, cwd=tmp_path, capture_output=True, text=True)
        assert (ran.returncode, ran.stderr) == (0, "")
        return ran.stdout

    def start_pod(image_variables, script=""):
        spec = inject()
        installer, recorder, _ = spec["initContainers"]
        for folder in ("python", "shell"):
            (tmp_path / folder).mkdir(exist_ok=True)
        run(installer, installer["command"], os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"})
        run(recorder, recorder["command"], image_variables | {"LD_PRELOAD": "/only/in/the/image.so"})
        command = ["/bin/sh", "-c", f'{script} exec "$0" -c "$1"', sys.executable, REPORT]
        return json.loads(run(spec["containers"][0], command, image_variables))

    return start_pod


def test_the_images_folders_follow_ours_in_the_engine_and_its_children(start, tmp_path):
    path, childs_path, variable, _ = start({"PYTHONPATH": "/app:/lib with $pace"})

    assert path[1:4] == [f"{tmp_path}/python", "/app", "/lib with $pace"]
    assert childs_path == path
    assert variable == f"{tmp_path}/python:/app:/lib with $pace"


def test_a_script_that_extends_the_variable_gets_the_order_that_it_meant(start, tmp_path):
    path, *_ = start({"PYTHONPATH": "/app"}, "export PYTHONPATH=/before:$PYTHONPATH:/after;")

    assert path[1:5] == ["/before", f"{tmp_path}/python", "/app", "/after"]


def test_an_image_without_one_gains_no_folder_even_if_its_init_containers_run_twice(start, tmp_path):
    start({"PYTHONPATH": "/app"})

    path, _, variable, _ = start({})

    assert variable == f"{tmp_path}/python"
    assert str(tmp_path) not in path


def test_the_images_own_sitecustomize_still_runs(start, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/sitecustomize.py").write_text("import os; os.environ['IMAGES_OWN_RAN'] = 'yes'")

    assert start({"PYTHONPATH": f"{tmp_path}/app"})[-1] == "yes"


# As a monitoring agent's does: it runs the module that it believes it hides, which is the first in any other folder.
CHAINING = """
import os, sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
spec = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != os.path.dirname(__file__)])
spec.loader.exec_module(module_from_spec(spec))
os.environ["IMAGES_OWN_RAN"] += ", then the agent's"
"""


def test_a_sitecustomize_that_runs_the_one_it_hides_does_not_loop_through_ours(start, tmp_path):
    for folder, program in (("agent", CHAINING), ("app", "import os; os.environ['IMAGES_OWN_RAN'] = 'the app'")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "sitecustomize.py").write_text(program)

    assert start({"PYTHONPATH": f"{tmp_path}/agent:{tmp_path}/app"})[-1] == "the app, then the agent's"


def test_an_engine_whose_pod_sets_the_variable_needs_no_further_container():
    spec = inject(engine(env=[{"name": "PYTHONPATH", "value": "/app"}]))
    assert [each["name"] for each in spec["initContainers"]] == ["kvpool-install", "kvpool"]


def test_each_engine_is_asked_in_its_own_image_as_the_user_that_the_pod_names():
    gpu = {"limits": {"nvidia.com/gpu": 1}}
    first = engine("a", image="a:1", imagePullPolicy="Never", resources=gpu, securityContext={"runAsUser": 7})
    spec = inject(first, engine("b", image="b:1", resources=gpu), securityContext={"runAsUser": 8})

    recorders = spec["initContainers"][1:-1]

    assert [(each["image"], each["securityContext"]["runAsUser"]) for each in recorders] == [("a:1", 7), ("b:1", 8)]
    assert recorders[0]["imagePullPolicy"] == "Never"
    for container, recorder in zip(spec["containers"], recorders, strict=True):
        assert recorder["command"][-1].endswith(">" + container["env"][1]["value"])
        assert "nvidia.com/gpu" not in recorder["resources"]["limits"]


@pytest.mark.parametrize(("reason", "blamed"), [("CrashLoopBackOff", True), ("ImagePullBackOff", False)])
def test_the_status_gives_the_cure_if_that_container_fails_but_not_if_the_engines_image_is_missing(reason, blamed):
    waiting = {"name": "kvpool-path-0", "state": {"waiting": {"reason": reason}}}

    [diagnosis] = diagnose(pool(), [pod("a", status={"initContainerStatuses": [waiting]})], [], NOW).values()

    assert ("Set PYTHONPATH" in diagnosis.text) == blamed
