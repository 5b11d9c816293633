"""The operator's two replicas: both admit pods, and one reconciles."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from kubernetes.aio.client import ApiClient, Configuration

from harness.cluster import light
from harness.cluster.kube import until
from harness.cluster.release import operator_metrics
from kvpool_operator.kube.api import ApiError, KubeApi

INJECTED = 'kvpool_operator_admissions_total{outcome="injected"}'


def roles(http):
    """Wait for two replicas of which one leads, and return their names by role."""

    def found():
        leads = {name: samples["kvpool_operator_leader"] for name, samples in operator_metrics(http).items()}
        assert sum(leads.values()) <= 1
        return sorted(leads.values()) == [0, 1] and {
            "leader" if lead else "standby": name for name, lead in leads.items()
        }

    return until(found)


@contextmanager
def stream_of_pods(space):
    """They pass all of admission but are not stored, so there can be far more than a node could run."""
    sidecars, over = [], threading.Event()

    def create():
        while not over.wait(0.02):
            pod = space.post(light.pod("new"), dryRun="All").json()
            sidecars.append("initContainers" in pod.get("spec", {}))

    threads = [threading.Thread(target=create) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield sidecars
    finally:
        over.set()
        for thread in threads:
            thread.join()


def test_with_either_replica_deleted_every_pod_gets_its_sidecar_and_no_event_is_doubled(http, space, system):
    space.create(light.pool())
    space.wait_for("Serving", kind="Ready")

    with stream_of_pods(space) as sidecars:
        for role in ("leader", "standby"):
            doomed = roles(http)[role]
            system.delete("pods", doomed)
            until(lambda doomed=doomed: not system.get("pods", doomed))
        roles(http)
        until(lambda: all(samples[INJECTED] for samples in operator_metrics(http).values()))

    print(len(sidecars), "pods")
    assert (sidecars.count(False), len(sidecars) > 50) == (0, True)
    space.patch("kvpools", "chat", {"spec": {"salt": "for the new leader"}})
    space.wait_for("Serving", kind="Ready")
    assert [event["reason"] for event in space.events()] == ["Serving"]


def test_the_budget_lets_one_replica_go_at_a_time(system):
    def budget():
        status = system.get("poddisruptionbudgets", "kvpool-operator")["status"]
        return status["currentHealthy"], status["disruptionsAllowed"]

    until(lambda: budget() == (2, 1))


def test_a_status_is_not_written_over_a_newer_pool(http, space):
    async def write_late():
        async with ApiClient(Configuration(host=str(http.base_url))) as client:
            api = KubeApi(client)
            read = await api.pool(space.name, "chat")
            space.patch("kvpools", "chat", {"spec": {"salt": "newer"}})
            await api.set_status(read, {"members": 99})

    space.create(light.pool())
    with pytest.raises(ApiError) as refused:
        asyncio.run(write_late())

    assert (refused.value.status, space.status().get("members") == 99) == (409, False)
