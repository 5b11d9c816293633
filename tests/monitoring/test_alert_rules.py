"""`promtool test rules`, on four hours of one pool, with a sample a minute."""

import json
import subprocess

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
    "kvpool_fingerprints": 1,
    "kvpool_hand_over_grace_seconds_needed": 0,
    "kvpool_failed_fetches_total": 0,
    "kvpool_hits_total": 90,
    "kvpool_misses_total": 10,
}
OF_THE_METASERVER = {"kvpool_fingerprints", "kvpool_hand_over_grace_seconds_needed"}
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
    "KVPoolHandOverCutShort": ({"kvpool_hand_over_grace_seconds_needed": 90}, 1, 2),
}


def series(pool, fault, minutes):
    for name, usual in HEALTHY.items():
        values = [usual] * MINUTES
        values[FAULT_STARTS : FAULT_STARTS + minutes] = [fault.get(name, usual)] * minutes
        if name.endswith("_total"):
            values = [sum(values[: minute + 1]) for minute in range(MINUTES)]
        job = "kvpool-metaserver" if name in OF_THE_METASERVER else "kvpool-sidecar"
        labels = f'job="{job}", namespace="serving", pool="{pool}", pod="{pool}-{job}"'
        yield {"series": f"{name}{{{labels}}}", "values": " ".join(map(str, values))}


def fired(minute, *alerts, window="1s"):
    """Exactly these alerts were firing at some time in the window."""
    return {
        "expr": f'group by (alertname, pool) (count_over_time(ALERTS{{alertstate="firing"}}[{window}]))',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}", pool="chat"}}', "value": 1} for alert in alerts],
    }


@pytest.fixture
def check(tmp_path):
    def check(fault, minutes, *expectations):
        inputs = [*series("chat", fault, minutes), *series("bystander", {}, 0)]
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
