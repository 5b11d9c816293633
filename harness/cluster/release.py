"""The Helm release under test."""

import os
from pathlib import Path

from harness.cluster.kube import Namespace, run, until

ROOT = Path(__file__).parents[2]
CHART = str(ROOT / "charts/kvpool")
SYSTEM = "kvpool-system"
IMAGE = os.environ.get("KVPOOL_TEST_IMAGE", "kvpool:test")


def image_flags(image=IMAGE):
    repository, _, tag = image.rpartition(":")
    return "--set", f"image.repository={repository}", "--set", f"image.tag={tag}"


def install(http, *flags, chart=CHART):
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
    wait_for_webhook(http)


def uninstall():
    run("helm", "uninstall", "kvpool", "-n", SYSTEM, "--wait", "--ignore-not-found")


def wait_for_webhook(http):
    """A Service lags behind its pod's readiness. Only the webhook warns of a pool that is not there."""
    labels = {"kvpool.io/pool": ""}
    pod = {
        "kind": "Pod",
        "metadata": {"name": "x", "labels": labels},
        "spec": {"containers": [{"name": "x", "image": "x"}]},
    }
    until(lambda: "kvpool added" in Namespace(http, SYSTEM).post(pod, dryRun="All").headers.get("Warning", ""))
