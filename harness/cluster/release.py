"""The Helm release under test."""

import contextlib
import os
from pathlib import Path

from harness.cluster.kube import Namespace, is_ready, run, until

ROOT = Path(__file__).parents[2]
CHART = str(ROOT / "charts/kvpool")
SYSTEM = "kvpool-system"
IMAGE = os.environ.get("KVPOOL_TEST_IMAGE", "kvpool:test")
OPERATOR = "app.kubernetes.io/name=kvpool-operator"


def image_flags(image=IMAGE):
    repository, _, tag = image.rpartition(":")
    return "--set", f"image.repository={repository}", "--set", f"image.tag={tag}"


def install(http, *flags, chart=CHART, served=SYSTEM):
    run(
        "helm",
        "upgrade",
        "--install",
        "kvpool",
        chart,
        "-n",
        SYSTEM,
        "--create-namespace",
        "--wait",
        *image_flags(),
        *flags,
    )
    wait_for_webhook(http, served)


@contextlib.contextmanager
def operator_stopped(http):
    system = Namespace(http, SYSTEM)
    replicas = system.get("deployments", "kvpool-operator")["spec"]["replicas"]
    system.patch("deployments", "kvpool-operator", {"spec": {"replicas": 0}})
    try:
        until(lambda: not system.kubectl("get", "pods", "-o", "name").stdout)
        yield
    finally:
        system.patch("deployments", "kvpool-operator", {"spec": {"replicas": replicas}})
        system.kubectl("rollout", "status", "deployment/kvpool-operator")
        wait_for_webhook(http)


def operator_metrics(http):
    """Return the samples of each replica that is ready, by its pod's name."""
    system, found = Namespace(http, SYSTEM), {}
    for pod in filter(is_ready, system.all("pods", OPERATOR)):
        name = pod["metadata"]["name"]
        lines = http.get(f"{system.path('pods', name)}:7470/proxy/metrics").raise_for_status().text.splitlines()
        found[name] = {
            sample: float(value) for sample, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")
        }
    return found


def uninstall():
    run("helm", "uninstall", "kvpool", "-n", SYSTEM, "--wait", "--ignore-not-found")


def wait_for_webhook(http, namespace=SYSTEM):
    """A Service lags behind its pod's readiness. Only the webhook warns of a pool that is not there."""
    labels = {"kvpool.io/pool": ""}
    pod = {
        "kind": "Pod",
        "metadata": {"name": "x", "labels": labels},
        "spec": {"containers": [{"name": "x", "image": "x"}]},
    }
    space = Namespace(http, namespace)
    # Many times in a row, since each call goes to either replica.
    until(lambda: all("kvpool added" in space.post(pod, dryRun="All").headers.get("Warning", "") for _ in range(12)))
