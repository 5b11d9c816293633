"""Upgrade from the released commit, with its own chart and programs, as the manual says."""

import pytest

from harness import released
from harness.cluster import light, release
from harness.cluster.kube import run, until

# The tests have no network, and the released commit needs the same packages as today's.
DOCKERFILE = f"""
FROM {release.IMAGE}
USER 0
COPY . /released
RUN cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \\
    && rm -r kvpool kvpool_* && cp -r /released/*/kvpool /released/*/kvpool_* .
USER 65532:65532
"""
OLD_IMAGE = release.IMAGE.rpartition(":")[0] + ":released"
SIDECAR = {
    "port": 9000,
    "env": [{"name": "A", "value": "b"}],
    "resources": {"requests": {"cpu": "10m"}, "limits": {"memory": "1Gi"}},
    "securityContext": {"runAsUser": 4321},
}


def remove_all():
    release.uninstall()
    run("kubectl", "delete", "crd/kvpools.kvpool.io")


@pytest.fixture
def old_release(http, tmp_path):
    released.released_packages(tmp_path)
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    run(str(release.ROOT / "tests/rigs/cluster/cluster"), "build", str(tmp_path), OLD_IMAGE, "--quiet")
    released.unpack(tmp_path, "charts")
    remove_all()
    try:
        values = "--set", "nodeSelector.kubernetes\\.io/os=linux", "--set", "resources.limits.memory=400Mi"
        release.install(http, *release.image_flags(OLD_IMAGE), *values, chart=str(tmp_path / "charts/kvpool"))
        yield
    finally:
        remove_all()
        release.install(http)


def test_stored_pools_stay_valid_and_no_pod_needs_a_restart(http, old_release, space, system):
    pools = {
        "plain": light.pool("plain") | {"spec": {"size": "16Mi"}},
        "full": light.pool("full", salt="2", hugePageSize="2Mi", decodeCheckpoints=2, sidecar=SIDECAR),
    }
    hopeless = light.pool("hopeless", size="64Gi", sidecar=SIDECAR)  # which a new pool may no longer be
    old = light.engine(env={"PROGRAM": light.PROGRAM.replace("import client", "import _client as client")})
    pods = (
        light.pod("a", old, pool="plain"),
        light.pod("b", old, pool="full", annotations={"role": "mixed", "size": "32Mi"}),
    )
    space.create(*pools.values(), hopeless, *pods)
    for pool in pools:
        space.wait_for("AllPodsSharing", pool)
    assert space.get("pods", "a")["spec"]["initContainers"][-1]["image"] == OLD_IMAGE
    light.save(space, "a", "prompt")

    release.install(http, "--reset-then-reuse-values")

    until(lambda: OLD_IMAGE not in system.kubectl("get", "pods", "-o", "json").stdout)
    assert [pod["spec"]["nodeSelector"] for pod in system.all("pods")] == [{"kubernetes.io/os": "linux"}] * 2
    for pool in (*pools, "hopeless"):  # an edit has each checked again, and judged by the new operator
        space.patch("kvpools", pool, {"spec": {"reclaim": {"policy": "lru"}}})
        space.kubectl("rollout", "status", f"deployment/{pool}-metaserver")
    for pool in pools:
        space.wait_for("AllPodsSharing", pool)
    light.expect_hit(space, "a", "prompt")
    assert [each for pool in pools for each in space.warnings(pool) if each[0] == "RestartNeeded"] == []

    assert "leave it out" in space.post(hopeless | {"metadata": {"name": "new"}}).text
    assert space.create(light.pod("c", pool="plain"))["spec"]["initContainers"][-1]["image"] == release.IMAGE
    space.patch("kvpools", "full", {"spec": {"sidecar": {"port": 9100}}})
    message = space.wait_for("RestartNeeded", "full")["message"]
    assert "a change of sidecar." in message
    until(lambda: ("RestartNeeded", message) in space.warnings("full"))
