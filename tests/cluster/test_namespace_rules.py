"""A pod that a LimitRange or a ResourceQuota admits without the label is admitted with it, and with its sidecar."""

import pytest

from harness.cluster import light
from harness.cluster.kube import Namespace, checked, until

SHAPES = {
    "nothing": {},
    "requests": {"requests": {"cpu": "500m", "memory": "1Gi"}},
    "burstable": {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"cpu": "550m", "memory": "1100Mi"}},
    "guaranteed": {"limits": {"cpu": "500m", "memory": "1Gi"}},
    "tiny": {"limits": {"cpu": "60m", "memory": "300Mi"}},
}


def limit_range(kind="Container", **item):
    return {"kind": "LimitRange", "metadata": {"name": "rule"}, "spec": {"limits": [{"type": kind} | item]}}


def quota(hard, **spec):
    return {"kind": "ResourceQuota", "metadata": {"name": "rule"}, "spec": {"hard": hard} | spec}


RULES = {
    "minimum": [limit_range(min={"cpu": "250m", "memory": "256Mi"})],
    "high minimum": [limit_range(min={"memory": "1Gi"})],
    "low maximum": [limit_range(max={"cpu": "60m", "memory": "300Mi"})],
    "low default": [limit_range(default={"cpu": "60m", "memory": "64Mi"})],
    "ratio": [limit_range(maxLimitRequestRatio={"cpu": "1.1", "memory": "1.1"})],
    "pod maximum": [limit_range("Pod", max={"cpu": "700m", "memory": "1500Mi"})],
    "pod minimum": [limit_range("Pod", min={"cpu": "500m", "memory": "1Gi"})],
    "pod ratio": [limit_range("Pod", maxLimitRequestRatio={"cpu": "1.2"})],
    "quota on limits": [quota({"limits.cpu": "900m", "limits.memory": "2Gi"})],
    "quota on requests": [quota({"cpu": "620m", "requests.memory": "2Gi"})],
    "quota and defaults": [
        limit_range(default={"cpu": "600m", "ephemeral-storage": "1Gi", "example.com/gpu": 1}),
        quota({"limits.cpu": "2", "limits.ephemeral-storage": "2500Mi", "requests.example.com/gpu": 2}),
    ],
}
# So that no metaserver takes a core. Its pod is admitted all the same.
PARKED = {"nodeSelector": {"kvpool-test": "nowhere"}}


def lay_down(space, *rules):
    space.create(*rules)
    until(lambda: all(each["status"].get("used") for each in space.all("resourcequotas")))


@pytest.fixture(scope="module")
def spaces(http):
    made = {name: Namespace.new(http) for name in RULES}
    try:
        for name, space in made.items():
            lay_down(space, *RULES[name])
            space.create(light.pool() | {"spec": {"size": "16Mi", "metaserver": PARKED}})
        yield made
    finally:
        for space in made.values():
            space.remove()


@pytest.mark.parametrize("rule", RULES)
def test_the_metaserver_and_each_pod_that_is_admitted_without_the_label_are_admitted(spaces, rule):
    space, tried = spaces[rule], 0
    until(lambda: space.all("pods"), 30)

    for shape, resources in SHAPES.items():
        labelled = light.pod("a", light.engine(resources=resources))
        plain = space.post(labelled | {"metadata": {"name": "a"}}, dryRun="All")
        if plain.is_success:
            tried += 1
            reply = space.post(labelled, dryRun="All")
            pod = checked(reply)
            assert "initContainers" in pod["spec"], (shape, reply.headers.get("Warning"))
            assert (pod["status"]["qosClass"] == "Guaranteed") >= (plain.json()["status"]["qosClass"] == "Guaranteed")

    assert tried


def test_where_the_pool_does_not_fit_the_pod_has_no_sidecar_and_the_status_names_the_rule(space):
    lay_down(space, limit_range(max={"memory": "512Mi"}))
    space.create(light.pool(size="1Gi", metaserver=PARKED))

    assert "LimitRange rule leaves 512Mi of memory" in space.apply(light.pod("a", **PARKED)).stderr
    assert "LimitRange rule leaves 512Mi of memory" in space.wait_for("SidecarNotInjected")["message"]


def test_under_a_minimum_and_a_default_cpu_limit_a_pod_shares_and_is_called_throttled(space):
    lay_down(space, limit_range(min={"memory": "256Mi"}, default={"cpu": "800m"}, defaultRequest={"cpu": "10m"}))
    space.create(light.pool(), light.pod("a"))

    light.save(space, "a", "prompt")

    condition = space.wait_for("SidecarThrottled")
    assert (condition["status"], "a CPU limit of 800m" in condition["message"]) == ("True", True)
    until(lambda: ("SidecarThrottled", condition["message"]) in space.warnings())
