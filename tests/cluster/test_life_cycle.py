"""Upgrade, lose and remove the operator while labelled pods serve."""

import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from harness.cluster import light, release
from harness.cluster.kube import is_ready, run, until
from harness.cluster.light import call, expect_hit, expect_sharing
from harness.cluster.local_operator import local_operator, silencing_relay
from harness.cluster.release import OPERATOR

SECRET = "kvpool-webhook-tls"


@contextmanager
def serving(space, pod):
    """Fail if the pod misses one answer, or if its status changes at all."""
    before = until(lambda: is_ready(found := space.get("pods", pod)) and found)
    answers, over = [], threading.Event()

    def keep_asking():
        while not over.wait(0.3):
            answers.append(call(space, pod, "/health"))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    assert set(answers) == {True}
    assert space.get("pods", pod)["status"] == before["status"]


def test_an_upgrade_keeps_pools_pods_and_webhook_and_updates_the_crd(http, space, system, tmp_path):
    chart = Path(shutil.copytree(release.CHART, tmp_path / "chart"))
    crd = chart / "files/crd.yaml"
    crd.write_text(crd.read_text().replace("What the pool should be.", "What the pool shall be."))
    space.create(light.pool(), light.pod("a"))
    light.save(space, "a", "prompt")
    certificate = system.get("secrets", SECRET)["data"]
    operators = {f"pod/{pod['metadata']['name']}" for pod in system.all("pods", OPERATOR)}

    with serving(space, "a"):
        # A flag that reaches the metaserver as a new image would.
        release.install(http, "--set", "image.pullPolicy=Never", chart=str(chart))
        until(lambda: operators.isdisjoint(system.kubectl("get", "pods", "-o", "name").stdout.split()))
        space.create(light.pod("b"))

        def pull_policies():
            pods = space.all("pods", "app.kubernetes.io/name=kvpool-metaserver")
            return [pod["spec"]["containers"][0]["imagePullPolicy"] for pod in pods]

        until(lambda: pull_policies() == ["Never"])
        expect_hit(space, "b", "prompt")
        space.wait_for("AllPodsSharing")

    assert "shall be" in run("kubectl", "get", "crd", "kvpools.kvpool.io", "-o", "yaml").stdout
    assert system.get("secrets", SECRET)["data"] == certificate


def test_a_changed_certificate_is_picked_up_with_no_restart(http, system):
    certificate, operators = system.get("secrets", SECRET)["data"], system.all("pods", OPERATOR)
    system.delete("secrets", SECRET)

    run("helm", "upgrade", "kvpool", release.CHART, "-n", release.SYSTEM, "--reset-then-reuse-values")

    assert system.get("secrets", SECRET)["data"]["ca.crt"] != certificate["ca.crt"]
    release.wait_for_webhook(http)
    assert [pod["status"] for pod in system.all("pods", OPERATOR)] == [pod["status"] for pod in operators]


def test_without_the_operator_pods_come_go_and_share_and_uninstalling_leaves_nothing_stuck(http, space, system):
    space.create(light.pool(), light.pod("a"), light.pod("b"))
    space.wait_sharing("a", "b")
    try:
        with serving(space, "a"):
            system.patch("deployments", "kvpool-operator", {"spec": {"replicas": 0}})
            until(lambda: not system.kubectl("get", "pods", "-o", "name").stdout)
            assert "initContainers" not in space.create(light.pod("late"))["spec"]
            space.delete("pods", "late")
            expect_sharing(space, "a", "b", "with the operator down")

            release.uninstall()
            assert "kvpool" not in run("kubectl", "get", "mutatingwebhookconfigurations,clusterroles").stdout
            expect_sharing(space, "a", "b", "with no operator at all")
            space.delete("kvpools", "chat")
            until(lambda: not space.get("kvpools", "chat") and not space.get("pods", "late"))
            until(lambda: not space.get("deployments", "chat-metaserver"))
            expect_hit(space, "a", "with no operator at all")
    finally:
        release.install(http)


def test_a_watch_that_goes_silent_is_renewed(http, space, tmp_path):
    with (
        release.operator_stopped(http),
        silencing_relay(http.base_url) as relay,
        local_operator(tmp_path, server=relay.url, watch_seconds=5),
    ):
        until(lambda: relay.silence("kvpools"))
        space.create(light.pool())
        until(lambda: space.get("services", "chat-metaserver"))


def test_the_operator_says_in_one_line_why_it_cannot_start(tmp_path):
    failed = run(sys.executable, "-m", "kvpool_cli", "operator", "--image=x", f"--tls-dir={tmp_path}", check=False)
    [line] = failed.stderr.splitlines()
    assert failed.returncode
    assert "Check --tls-dir" in line
