"""No fault of the cache takes an engine out of service."""

import json

from harness.cluster import light
from harness.cluster.kube import is_ready, until
from harness.cluster.light import engine, expect_hit, save

# The daemon is the child of the container's first process that listens on the admin port.
SIGNAL_DAEMON = """
import psutil, signal, sys
[pid] = {each.pid for each in psutil.net_connections() if each.laddr.port == 7470 and each.status == "LISTEN"} - {1}
psutil.Process(pid).send_signal(signal.Signals[sys.argv[1]])
print(pid)
"""


def test_a_pod_stays_ready_and_keeps_its_blocks_when_its_daemon_is_killed_or_frozen(space):
    space.create(light.pool(hugePageSize="2Mi"), light.pod("a"), light.pod("b"))
    space.wait_sharing("a", "b")
    before = until(lambda: is_ready(pod := space.get("pods", "a")) and pod)

    daemons = set()
    for signal in ("SIGKILL", "SIGSTOP"):
        save(space, "a", signal)
        daemons.add(space.kubectl("exec", "a", "-c", "kvpool", "--", "python", "-c", SIGNAL_DAEMON, signal).stdout)
        expect_hit(space, "a", signal)
        expect_hit(space, "b", signal)

    assert len(daemons) == 2
    assert space.get("pods", "a")["status"] == before["status"]  # no restart, and no condition ever changed


def test_in_a_rolling_update_new_pods_fetch_from_old_ones_and_no_fault_is_reported(space):
    def pods():
        return [pod["metadata"]["name"] for pod in space.all("pods", "app=chat")]

    def roll(**env):
        """Start a rollout that keeps its old pods until it is told to go on."""
        known = pods()
        template = {"spec": {"containers": [engine(env=env)]}}
        space.patch("deployments", "chat", {"spec": {"minReadySeconds": 500, "template": template}})
        [new] = until(lambda: set(pods()) - set(known))
        space.wait_sharing(new)
        return new

    def finish(new):
        space.wait_for("RolloutInProgress")
        space.patch("deployments", "chat", {"spec": {"minReadySeconds": 0}})
        until(lambda: pods() == [new])
        space.wait_for("AllPodsSharing")

    space.create(light.pool(), light.deployment("chat"))
    [old] = until(pods)
    save(space, old, "prompt")

    new = roll(VERSION="2")
    expect_hit(space, new, "prompt")
    assert space.sidecar(new, "/v1/stats")["peerHits"] == light.BLOCKS
    finish(new)
    expect_hit(space, new, "prompt")

    finish(roll(PARTS=json.dumps({"dtype": "float16"})))
    assert not space.faults()
