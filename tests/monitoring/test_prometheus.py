"""A real Prometheus scrapes a live pool. The alerts' delays are tested in test_alert_rules.py."""

import json
import math
import re
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from harness.support import eventually
from kvpool_cli.local.fleet import Fleet
from kvpool_common.api.defaults import DAY_SECONDS
from tests.monitoring.chart import alert_rules, monitoring_objects
from tests.monitoring.engines import (
    BLOCK_BYTES,
    attach,
    capped_sidecar,
    disk_flags,
    load,
    outrun_write_rate,
    save,
    share,
)
from tests.monitoring.operator_port import operator_port
from tests.monitoring.prometheus import NAMESPACE, POOL, engine_targets, metaserver_targets, operator_targets, scraping

OPERATORS = {"KVPoolPodsWithoutSidecar", "KVPoolOperatorNotReconciling", "KVPoolOperatorReplicaDown"}
DISKS = {("KVPoolDiskUnhealthy", "sick"), ("KVPoolWriteRateCostsHits", None)}
VARIABLES = {"$namespace": NAMESPACE, "$pool": POOL, "$__rate_interval": "10m"}


@pytest.fixture(scope="module")
def dashboard():
    (config_map,) = monitoring_objects("dashboard=true")
    return json.loads(config_map["data"]["kvpool.json"])


@pytest.fixture(scope="class")
def healthy(tmp_path_factory):
    with Fleet() as fleet, ExitStack() as stack:
        metaserver, a = fleet.metaserver(), fleet.sidecar(*disk_flags(tmp_path_factory.mktemp("disk")))
        b, unstarted = fleet.sidecar(), fleet.sidecar(start=False)
        operator = stack.enter_context(operator_port(fleet.free_port()))
        targets = [
            *operator_targets("operator", operator),
            *metaserver_targets("metaserver", metaserver),
            *engine_targets("a", a),
            *engine_targets("b", b),
            *engine_targets("downloading", unstarted, phase="Pending"),
        ]
        folder = tmp_path_factory.mktemp("prometheus")
        prometheus = stack.enter_context(scraping(targets, folder=folder, port=fleet.free_port()))
        fleet.wait_ready()
        engines = [stack.enter_context(attach(sidecar)) for sidecar in (a, b)]
        eventually(lambda: len(prometheus.query("kvpool_engines == 1")) == 2, 60)  # a rate needs a sample from before
        share(metaserver, *engines)
        yield SimpleNamespace(prometheus=prometheus, daemons=[metaserver, a, operator])


def filled(expression):
    return re.sub(r"\$\w+", lambda variable: VARIABLES[variable[0]], expression)


def drawn(prometheus, panel):
    """Return the latest value of each line of a panel, by its legend. A NaN draws nothing."""
    return {
        target.get("legendFormat", "").replace("{{", "{").replace("}}", "}").format(**labels): value
        for target in panel["targets"]
        for labels, value in prometheus.query(filled(target["expr"]))
        if not math.isnan(value)
    }


def alerts(prometheus):
    """Return the annotations of the alerts that are pending or firing, by name and pod."""
    found = prometheus.get("alerts")["alerts"]
    return {(each["labels"]["alertname"], each["labels"].get("pod")): each["annotations"] for each in found}


def check_wording(annotations, *subjects):
    assert re.search(rf"{NAMESPACE}/({'|'.join(subjects)})\b", annotations["summary"])
    assert not re.search(r"  |<|{{", annotations["description"]), "a label is missing, or a template failed"


def panel_named(dashboard, title):
    (panel,) = (panel for panel in dashboard["panels"] if panel["title"] == title)
    return panel


class TestHealthyPool:
    def test_each_running_daemon_is_scraped_once_and_labelled_with_its_pool(self, healthy):
        targets = [target["labels"] for target in healthy.prometheus.get("targets")["activeTargets"]]

        assert sorted((each["job"], each["namespace"], each.get("pool"), each["pod"]) for each in targets) == [
            ("kvpool-metaserver", NAMESPACE, POOL, "metaserver"),
            ("kvpool-operator", "kvpool-system", None, "operator"),
            ("kvpool-sidecar", NAMESPACE, POOL, "a"),
            ("kvpool-sidecar", NAMESPACE, POOL, "b"),
        ]

    def test_every_dashboard_query_returns_data(self, healthy, dashboard):
        queries = [filled(target["expr"]) for panel in dashboard["panels"] for target in panel["targets"]]

        assert len(queries) > len(dashboard["panels"]) > 0
        for query in queries:
            print(query)
            eventually(lambda query=query: any(not math.isnan(value) for _, value in healthy.prometheus.query(query)))

    @pytest.mark.parametrize(
        ("title", "expected"),
        [
            ("Members", {"": 2}),
            ("Memory in use", {"": 14 * BLOCK_BYTES}),
            ("Copies per block", {"": 1.4}),
            ("Blocks by owner count", {"1": 6, "2": 4, "3": 0, "4+": 0}),
            ("Hit rate by pod", {"a": 1, "b": 0.8}),
            ("Hit rate by memory", dict.fromkeys(["0.5", "1", "2", "4", "8", "unlimited"], 7 / 8)),
            ("Hand-overs", {"handed_over": 0, "lost": 0}),
            ("Grace period needed", {"": 0}),
            ("Disk in use", {"a": 0}),
            ("writeRate costs hits", {"": 0}),
            (
                "Sidecars in trouble",
                dict.fromkeys(["down", "no memory", "no engine", "no metaserver", "no transport", "sick disk"], 0),
            ),
        ],
    )
    def test_a_panel_shows_what_the_pool_did(self, healthy, dashboard, title, expected):
        eventually(lambda: drawn(healthy.prometheus, panel_named(dashboard, title)) == pytest.approx(expected))

    def test_the_dashboard_offers_the_pool(self, healthy, dashboard):
        offered = {}
        for variable in filter(lambda each: each["type"] == "query", dashboard["templating"]["list"]):
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", filled(variable["query"])).groups()
            offered[variable["name"]] = healthy.prometheus.get(f"label/{label}/values", **{"match[]": series})

        assert offered == {"namespace": [NAMESPACE], "pool": [POOL]}

    def test_no_alert_is_pending(self, healthy):
        eventually(lambda: healthy.prometheus.query("rate(kvpool_misses_total[1m]) > 0"))
        eventually(lambda: not alerts(healthy.prometheus))

        (group,) = healthy.prometheus.get("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}

    def test_the_metrics_follow_the_conventions_of_prometheus(self, healthy):
        for daemon in healthy.daemons:
            subprocess.run(["promtool", "check", "metrics"], input=daemon.metrics_text(), text=True, check=True)


def leave_in_a_hurry(fleet, metaserver):
    """Return a hand-over that had time to begin but not to end. How long that is depends on the machine."""
    for seconds in (0.05 * 2**step for step in range(7)):
        giver = fleet.sidecar("--hand-over-seconds", str(seconds), size="300Mi")
        fleet.wait_ready()
        with attach(giver) as engine:
            for prompt in range(16):
                save(engine, f"{seconds}/{prompt}", 256)
        giver.stop()
        if timed := [each for each in metaserver.get("/v1/hand-overs") if each["graceSecondsNeeded"]]:
            return timed[0]
    pytest.fail(f"None was cut short: {metaserver.get('/v1/hand-overs')}")


def test_a_hand_over_that_runs_out_of_time_is_drawn_and_its_alert_names_the_grace_period(fleet, dashboard, tmp_path):
    metaserver = fleet.metaserver()
    fleet.sidecar(size="300Mi")
    with scraping(metaserver_targets("metaserver", metaserver), folder=tmp_path, port=fleet.free_port()) as prometheus:
        rates, needed = panel_named(dashboard, "Hand-overs"), panel_named(dashboard, "Grace period needed")
        eventually(lambda: drawn(prometheus, rates), 60)  # a rate needs a sample from before

        grace = leave_in_a_hurry(fleet, metaserver)["graceSecondsNeeded"]

        annotations = eventually(lambda: alerts(prometheus).get(("KVPoolHandOverCutShort", None)))
        check_wording(annotations, POOL)
        assert f"terminationGracePeriodSeconds in the pod template at least {grace}," in annotations["description"]
        assert drawn(prometheus, needed) == {"": grace}
        assert {outcome for outcome, rate in drawn(prometheus, rates).items() if rate} == {"handed_over", "lost"}


def test_a_sick_disk_and_a_write_rate_that_costs_hits_are_drawn_and_raise_their_alerts(fleet, dashboard, tmp_path):
    def panel(title):
        return drawn(prometheus, panel_named(dashboard, title))

    (tmp_path / "no-folder").touch()
    metaserver, capped = fleet.metaserver(), capped_sidecar(fleet, tmp_path / "disk")
    sick = fleet.sidecar(*disk_flags(tmp_path / "no-folder"))
    targets = [
        *metaserver_targets("metaserver", metaserver),
        *engine_targets("capped", capped),
        *engine_targets("sick", sick),
    ]
    with scraping(targets, folder=tmp_path, port=fleet.free_port()) as prometheus:
        fleet.wait_ready()
        with attach(capped) as engine, attach(sick, "another model"):
            eventually(lambda: "capped" in panel("Drive writes a day"), 60)  # a rate needs a sample from before

            outrun_write_rate(engine)

            found = eventually(lambda: (now := alerts(prometheus)).keys() >= DISKS and now)
            assert ("KVPoolDiskUnhealthy", "capped") not in found
            for alert in DISKS:
                check_wording(found[alert], POOL, "sick")
            assert (panel("Sidecars in trouble")["sick disk"], panel("writeRate costs hits")) == (1, {"": 1})
            eventually(lambda: panel("Hit rate by disk") == {"0": 0.25, "0.5": 1, "1": 1, "2": 1, "4": 1})
            eventually(lambda: prometheus.query("sum(kvpool_misses_total) == 20"))  # so the last load is scraped
            hits, writes, disk = panel("Disk hits"), panel("Disk writes"), capped.get("/v1/classes")["disk"]
            wear = panel("Drive writes a day")["capped"]
            assert hits["from a disk"] / hits["all hits"] == pytest.approx(0.5, rel=0.1)  # each rate has its own time
            assert wear * disk["size"] / DAY_SECONDS / writes["written"] == pytest.approx(1, rel=0.1)
            assert writes["writeRate"] == 50 + (1 << 30)
            assert panel("Disk in use")["capped"] == pytest.approx(disk["blocks"] / disk["capacityBlocks"])
            assert {cause for cause, rate in panel("Blocks lost to the disks").items() if rate} == {"write_rate"}


def test_the_operators_alerts_name_its_own_namespace_or_the_pools(fleet, tmp_path):
    with operator_port(fleet.free_port(), leading=False, missing_sidecars={(NAMESPACE, POOL): 2}) as replica:
        dead = SimpleNamespace(admin=f"127.0.0.1:{fleet.free_port()}")
        targets = operator_targets("living", replica) + operator_targets("dead", dead)
        with scraping(targets, folder=tmp_path, port=fleet.free_port()) as prometheus:
            found = eventually(
                lambda: (now := alerts(prometheus)) and {name for name, _ in now} == OPERATORS and now, 60
            )

    check_wording(found["KVPoolPodsWithoutSidecar", None], POOL)
    assert "kvpool-system/dead " in found["KVPoolOperatorReplicaDown", "dead"]["summary"]
    assert "-n kvpool-system " in found["KVPoolOperatorNotReconciling", None]["description"]


def test_real_faults_raise_every_other_alert_and_name_the_right_pod(fleet, tmp_path, monkeypatch):
    metaserver, good, too_big = fleet.metaserver(), fleet.sidecar(), fleet.sidecar(size="15Ti")
    with monkeypatch.context() as patch:
        patch.setenv("UCX_TLS", "none-such")
        no_nixl = fleet.sidecar()
    unreachable = fleet.sidecar("--advertise", f"127.0.0.1:{fleet.free_port()}")
    sidecars = {"good": good, "too-big": too_big, "no-nixl": no_nixl, "unreachable": unreachable}
    targets = metaserver_targets("metaserver", metaserver)
    targets += [target for name, sidecar in sidecars.items() for target in engine_targets(name, sidecar)]
    lasting = {("KVPoolMemoryUnavailable", "too-big"), ("KVPoolTransportDown", "no-nixl"), ("KVPoolOperatorDown", None)}
    seen = {}

    def expect(*passing):
        wanted = lasting | set(passing)
        print("expecting", wanted)
        seen.update(eventually(lambda: (found := alerts(prometheus)).keys() == wanted and found, 60))

    with scraping(targets, folder=tmp_path, port=fleet.free_port()) as prometheus:
        eventually(lambda: good.is_ready() and no_nixl.is_ready() and unreachable.is_ready(), 120)
        expect(*(("KVPoolEngineNotAttached", name) for name in ("good", "no-nixl", "unreachable")))

        with attach(good) as loader, attach(unreachable) as saver, attach(no_nixl):
            save(saver, "prompt", 4)
            eventually(lambda: not load(loader, "prompt", 4) and good.get("/v1/status")["unreachablePeers"])
            lasting |= {("KVPoolPeerFetchesFailing", "good"), ("KVPoolNoHits", None)}
            expect()

        with attach(good, "one model"), attach(no_nixl, "another model"), attach(unreachable, "one model"):
            expect(("KVPoolFingerprintsDiffer", None))

            metaserver.kill()
            too_big.kill()
            lasting.remove(("KVPoolMemoryUnavailable", "too-big"))
            expect(("KVPoolMetaserverUnreachable", None), ("KVPoolSidecarDown", "too-big"))

    assert {name for name, _ in seen} == {rule["alert"] for rule in alert_rules()} - {
        "KVPoolHandOverCutShort",
        *OPERATORS,
        *(name for name, _ in DISKS),
    }
    del seen["KVPoolOperatorDown", None]  # none was scraped here, and it has no pool to name
    for annotations in seen.values():
        check_wording(annotations, POOL, *sidecars)
