"""The operator as a platform team sets it up, and the faults of its own that take long to show."""

import json
import os
import signal
import time
from contextlib import ExitStack

from harness.cluster import light, release
from harness.cluster.kube import run, until
from harness.cluster.local_operator import local_operator

ACCOUNT = f"--as=system:serviceaccount:{release.SYSTEM}:kvpool-operator"
VALUES = {
    "crds": {"enabled": False},
    "commonLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
    "priorityClassName": "system-cluster-critical",
    "containerSecurityContext": {"runAsUser": 4321},
    "podDisruptionBudget": {"minAvailable": 1},
}


def may(verb, resource, namespace):
    return (
        run("kubectl", "auth", "can-i", "-n", namespace, verb, resource, ACCOUNT, check=False).stdout.strip() == "yes"
    )


def test_with_a_list_of_namespaces_it_serves_those_and_has_no_right_elsewhere(http, new_space, system, tmp_path):
    served, doomed, other = new_space(), new_space(), new_space()
    (tmp_path / "values").write_text(json.dumps(VALUES | {"watchNamespaces": [doomed.name, served.name]}))
    try:
        release.install(http, "-f", str(tmp_path / "values"), served=served.name)
        assert [may("create", "deployments", space.name) for space in (served, other, system)] == [True, False, False]
        assert not may("list", "pods", other.name)
        served.create(light.pool(), light.pod("a"), light.pod("b"))
        light.expect_sharing(served, "a", "b", "prompt")
        assert "watchNamespaces" in other.apply(light.pool()).stderr
        assert "initContainers" not in other.create(light.pod("a"))["spec"]

        # Its Role goes with a namespace, which must not keep the operator from the others.
        run("kubectl", "delete", "namespace", doomed.name)
        system.kubectl("rollout", "restart", "deployment/kvpool-operator")
        system.kubectl("rollout", "status", "deployment/kvpool-operator")
        served.patch("kvpools", "chat", {"spec": {"reclaim": {"policy": "lru"}}})
        served.wait_for("AllPodsSharing")
        logs = ("logs", "-l", release.OPERATOR, "--tail=99")  # fails if an old replica ends meanwhile
        until(lambda: "attempt #6 failed" in system.kubectl(*logs, check=False).stdout)
        assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in system.all("pods")] == [0, 0]
        assert not other.status()
    finally:
        release.uninstall()
        release.install(http)


def test_a_leader_that_is_killed_is_succeeded_once_its_lease_has_expired(http, space, system, tmp_path):
    def holder():
        return system.get("leases", "kvpool-operator")["spec"].get("holderIdentity", "")

    with ExitStack() as stack:
        with release.operator_stopped(http):
            leader = stack.enter_context(local_operator(tmp_path))
            until(lambda: holder().endswith(f"_{leader.pid}"))
        assert not any(samples["kvpool_operator_leader"] for samples in release.operator_metrics(http).values())
        os.kill(leader.pid, signal.SIGKILL)
        killed_at = time.monotonic()

        space.create(light.pool())
        until(space.status)

    print(f"succeeded after {time.monotonic() - killed_at:.1f} s")
    assert holder().startswith("kvpool-operator-")


def test_a_sidecar_that_its_users_own_limit_throttles_says_so(space):
    space.create(
        light.pool(sidecar={"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": 0.4}}}), light.pod("a")
    )
    space.wait_for("AllPodsSharing")

    space.kubectl("exec", "a", "-c", "kvpool", "--", "timeout", "12", "sh", "-c", "while :; do :; done", check=False)

    assert "CPU limit throttles it" in space.wait_for("SidecarThrottled")["message"]


def test_a_kill_for_memory_that_spares_the_container_is_reported_too(space):
    """As on cgroup v1. Version 2 ends the whole container."""
    space.create(light.pool(), light.pod("a"))
    space.wait_for("AllPodsSharing")

    space.kubectl("exec", "a", "-c", "kvpool", "--", "python", "-c", "b'x' * 2**30", check=False)

    assert "killed for lack of memory" in space.wait_for("SidecarOutOfMemory")["message"]
