"""The resources that kvpool's containers get under a namespace's rules. tests/cluster has the API server's verdict."""

import pytest

from kvpool_operator.injection.inject import injected
from kvpool_operator.injection.pod_settings import CannotJoin
from kvpool_operator.resources.fitting import NoRoom
from kvpool_operator.resources.metaserver import metaserver_resources
from tests.unit.operator.builders import IMAGE, engine, limit_range, manifest, pool, quota

BURSTABLE = {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {"cpu": 2, "memory": "2Gi"}}
GUARANTEED = {"requests": BURSTABLE["limits"], "limits": BURSTABLE["limits"]}


def added(rules, its_engine=BURSTABLE, of=None, **spec):
    pod = injected(manifest(engine(resources=its_engine), **spec), of or pool(), IMAGE, rules=rules)
    return {each["name"]: each["resources"] for each in pod["spec"]["initContainers"]}


def pair(resources, name):
    return resources["requests"].get(name), resources["limits"].get(name)


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [
        (limit_range(min={"cpu": "250m"}), "cpu", ("250m", None)),
        (limit_range(min={"memory": "2Gi"}), "memory", ("2048Mi", "2048Mi")),
        (limit_range(max={"memory": "1300Mi"}), "memory", ("1300Mi", "1300Mi")),
        (limit_range(default={"cpu": 4}), "cpu", ("100m", "4000m")),
        (limit_range(default={"cpu": "60m"}), "cpu", ("100m", "100m")),
        (limit_range(max={"cpu": "60m"}), "cpu", ("60m", "60m")),
        (limit_range(maxLimitRequestRatio={"cpu": 3}), "cpu", ("334m", "999m")),
        (limit_range(default={"nvidia.com/gpu": 1}), "nvidia.com/gpu", ("0", "0")),
        (limit_range("Pod", max={"cpu": "2300m"}), "cpu", ("100m", "300m")),
        (limit_range("PersistentVolumeClaim", max={"cpu": 0}), "cpu", ("100m", None)),
        (limit_range(maxLimitRequestRatio={"ephemeral-storage": 2}), "ephemeral-storage", ("256Mi", "256Mi")),
        (quota({"limits.cpu": 100}), "cpu", ("100m", "250m")),
        (quota({"limits.cpu": 10}, {"limits.cpu": "7800m"}), "cpu", ("100m", "200m")),
        (quota({"requests.cpu": 1}), "cpu", ("0m", None)),
        (quota({"cpu": "1020m", "pods": 1}), "cpu", ("20m", None)),
        (quota({"limits.cpu": 2}, scopes=["Terminating"]), "cpu", ("100m", None)),
        (quota({"memory": "2Gi"}, {"memory": "1500Mi"}), "memory", ("1416Mi", "1416Mi")),  # it is refused anyway
    ],
)
def test_the_sidecar_moves_as_little_as_the_rule_asks(rules, name, expected):
    assert pair(added(rules)["kvpool"], name) == expected


@pytest.mark.parametrize(("engines", "sidecars"), [(1, "250m"), (4, "500m"), (32, "999m")])
def test_under_a_quota_the_sidecars_cpu_goes_by_its_pods_and_not_by_a_large_default(engines, sidecars):
    rules = quota({"limits.cpu": 100})._replace(limit_ranges=limit_range(default={"cpu": 4}).limit_ranges)
    its_engine = {"requests": {"cpu": "500m"}, "limits": {"cpu": engines}}
    assert pair(added(rules, its_engine)["kvpool"], "cpu") == ("100m", sidecars)


def test_a_pod_that_is_guaranteed_by_its_own_resources_stays_so():
    its_pool, rules = pool(hugePageSize="2Mi"), quota({"limits.cpu": 100})
    own = {side: dict(amounts) for side, amounts in GUARANTEED.items()}
    grown = injected(manifest(engine(), resources=own), its_pool, IMAGE, rules=rules)["spec"]["resources"]
    assert grown["requests"] == grown["limits"] != GUARANTEED["limits"]


def test_a_minimum_holds_for_the_init_containers_too():
    found = added(limit_range(min={"memory": "256Mi"}))
    assert pair(found["kvpool-install"], "memory") == pair(found["kvpool-path-0"], "memory") == ("256Mi", "256Mi")


@pytest.mark.parametrize("rules", [quota({"requests.cpu": "2200m"}), limit_range(max={"cpu": "200m"})])
def test_a_guaranteed_pod_stays_guaranteed(rules):
    assert {pair(each, "cpu") for each in added(rules, GUARANTEED).values()} == {("200m", "200m")}


@pytest.mark.parametrize(("priority", "limit"), [("high", "250m"), ("low", None)])
def test_a_quota_counts_only_for_its_priority_class(priority, limit):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}
    rules = quota({"limits.cpu": 100}, scopeSelector={"matchExpressions": [scope]})
    assert pair(added(rules, priorityClassName=priority)["kvpool"], "cpu") == ("100m", limit)


def test_hugepages_do_not_use_up_a_quota_on_memory():
    found = added(quota({"limits.memory": "1Ti"}), of=pool(hugePageSize="2Mi"))
    assert pair(found["kvpool"], "memory") == ("392Mi", "392Mi")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (limit_range(max={"memory": "1Gi"}), "LimitRange range leaves 1024Mi of memory .* needs 1288Mi"),
        (limit_range("Pod", max={"memory": "3Gi"}), "LimitRange range leaves 1024Mi of memory"),
        (quota({"requests.memory": "2Gi"}), "ResourceQuota team leaves 1024Mi of memory"),
        (limit_range("Pod", maxLimitRequestRatio={"cpu": 1}), "LimitRange range leaves 0m of cpu"),
        (quota({"limits.cpu": 2}), "ResourceQuota team leaves 0m of cpu .* needs 50m"),
    ],
)
def test_a_rule_that_leaves_too_little_is_named(rules, message):
    with pytest.raises(NoRoom, match=message):
        added(rules)


def test_a_pod_with_no_resources_is_not_moved_under_a_quota_that_would_refuse_it():
    with pytest.raises(CannotJoin, match="fall under ResourceQuota team"):
        added(quota({"cpu": 100}, scopes=["NotBestEffort"]), {})


def test_the_metaserver_takes_a_share_of_a_quota_however_full_it_is():
    hard = {"limits.cpu": 4, "limits.memory": "4Gi"}
    for used in ({}, hard):
        assert metaserver_resources(pool(), quota(hard, used))["limits"] == {"cpu": "500m", "memory": "512Mi"}


def test_the_metaserver_meets_a_limit_range():
    rules = limit_range(min={"memory": "256Mi"}, max={"memory": "1Gi"})
    assert pair(metaserver_resources(pool(), rules), "memory") == ("256Mi", "1024Mi")
