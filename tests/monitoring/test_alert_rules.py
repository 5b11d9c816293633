"""`promtool test rules`, on four hours of one pool, with a sample a minute."""

import json
import subprocess
from itertools import accumulate

import pytest

from tests.monitoring.chart import CHART, alert_rules

MINUTES, FAULT_STARTS = 240, 20

# A gauge's value, or a counter's rise in a minute.
HEALTHY = {
    "up": 1,
    "kvpool_pool_allocated": 1,
    "kvpool_engines": 1,
    "kvpool_metaserver_connected": 1,
    "kvpool_transport_up": 1,
    "kvpool_disk_healthy": 1,
    "kvpool_write_rate_costs_hits": 0,
    "kvpool_fingerprints": 1,
    "kvpool_hand_over_grace_seconds_needed": 0,
    "kvpool_failed_fetches_total": 0,
    "kvpool_hits_total": 90,
    "kvpool_misses_total": 10,
    "kvpool_pods_without_sidecar": 0,
}
# Of the first of two replicas. The second stands by, and is down only where a fault says so.
OPERATOR = {"up": 1, "kvpool_operator_leader": 1, "kvpool_operator_failing_pools": 0}
OF_THE_METASERVER = {"kvpool_fingerprints", "kvpool_hand_over_grace_seconds_needed", "kvpool_write_rate_costs_hits"}
# Each fault, the minutes for which it may last unreported, and those after which its alert must fire.
FAULTS = {
    "KVPoolSidecarDown": ({"up": 0}, 4, 6),
    "KVPoolMemoryUnavailable": ({"kvpool_pool_allocated": 0, "kvpool_engines": 0, "kvpool_transport_up": 0}, 9, 11),
    "KVPoolEngineNotAttached": ({"kvpool_engines": 0}, 29, 31),
    "KVPoolMetaserverUnreachable": ({"kvpool_metaserver_connected": 0}, 4, 6),
    "KVPoolTransportDown": ({"kvpool_transport_up": 0}, 4, 6),
    "KVPoolPeerFetchesFailing": ({"kvpool_failed_fetches_total": 1}, 9, 16),
    "KVPoolFingerprintsDiffer": ({"kvpool_fingerprints": 2}, 59, 61),
    "KVPoolNoHits": ({"kvpool_hits_total": 0}, 60, 71),
    "KVPoolDiskUnhealthy": ({"kvpool_disk_healthy": 0}, 9, 11),
    "KVPoolWriteRateCostsHits": ({"kvpool_write_rate_costs_hits": 1}, 29, 31),
    "KVPoolHandOverCutShort": ({"kvpool_hand_over_grace_seconds_needed": 90}, 1, 2),
    "KVPoolPodsWithoutSidecar": ({"kvpool_pods_without_sidecar": 2}, 4, 6),
    "KVPoolOperatorDown": ({"first": {"up": 0}, "second": {"up": 0}}, 4, 6),
    "KVPoolOperatorReplicaDown": ({"second": {"up": 0}}, 14, 16),
    "KVPoolOperatorNotReconciling": ({"first": {"kvpool_operator_leader": 0}}, 9, 11),
}


def samples(name, usual, fault, minutes):
    values = [usual] * MINUTES
    values[FAULT_STARTS : FAULT_STARTS + minutes] = [fault.get(name, usual)] * minutes
    return " ".join(map(str, accumulate(values) if name.endswith("_total") else values))


def operator_series(fault, minutes):
    for pod, healthy in {"first": OPERATOR, "second": OPERATOR | {"kvpool_operator_leader": 0}}.items():
        labels = f'job="kvpool-operator", namespace="kvpool-system", pod="{pod}"'
        for name, usual in healthy.items():
            yield {"series": f"{name}{{{labels}}}", "values": samples(name, usual, fault.get(pod, {}), minutes)}


def series(pool, fault, minutes):
    for name, usual in HEALTHY.items():
        job = "kvpool-metaserver" if name in OF_THE_METASERVER else "kvpool-sidecar"
        labels = f'job="{job}", namespace="serving", pool="{pool}", pod="{pool}-{job}"'
        yield {"series": f"{name}{{{labels}}}", "values": samples(name, usual, fault, minutes)}


def fired(minute, *alerts, window="1s"):
    """Exactly these alerts were firing at some time in the window."""
    pools = {alert: "" if "Operator" in alert else ', pool="chat"' for alert in alerts}
    return {
        "expr": f'group by (alertname, pool) (count_over_time(ALERTS{{alertstate="firing"}}[{window}]))',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"{pools[alert]}}}', "value": 1} for alert in alerts],
    }


@pytest.fixture
def check(tmp_path):
    def check(fault, minutes, *expectations):
        inputs = [*series("chat", fault, minutes), *series("bystander", {}, 0), *operator_series(fault, minutes)]
        tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": expectations}]
        (tmp_path / "test.json").write_text(json.dumps({"rule_files": [f"{CHART}/files/alerts.yaml"], "tests": tests}))
        subprocess.run(["promtool", "test", "rules", tmp_path / "test.json"], check=True)

    return check


def test_every_alert_has_a_fault():
    assert FAULTS.keys() == {rule["alert"] for rule in alert_rules()}


@pytest.mark.parametrize("alert", FAULTS)
def test_a_lasting_fault_fires_its_alert_alone_until_it_is_cured(check, alert):
    fault, _, due = FAULTS[alert]

    check(fault, 120, fired(FAULT_STARTS + due, alert), fired(MINUTES, alert, window="4h"), fired(FAULT_STARTS + 130))


@pytest.mark.parametrize("alert", FAULTS)
def test_a_passing_fault_fires_nothing(check, alert):
    fault, tolerated, _ = FAULTS[alert]

    check(fault, tolerated, fired(MINUTES, window="4h"))


def test_an_idle_pool_fires_nothing(check):
    check({"kvpool_hits_total": 0, "kvpool_misses_total": 0}, 200, fired(MINUTES, window="4h"))


def test_a_leader_whose_passes_keep_failing_is_not_reconciling_either(check):
    check(
        {"first": {"kvpool_operator_failing_pools": 1}}, 120, fired(FAULT_STARTS + 11, "KVPoolOperatorNotReconciling")
    )
