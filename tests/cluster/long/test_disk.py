"""Pods with a disk. The volumes are folders of this machine, which is the cluster's only node."""

import contextlib

import pytest

from harness.cluster import light, rollouts
from harness.cluster.kube import checked, is_ready, until
from harness.cluster.light import BLOCKS, call
from kvpool_operator.resources.containers import restricted

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
CLAIM = {"persistentVolumeClaim": {"claimName": "cache"}}
GROUP = 4242
FAST = "1Gi"  # by default, a disk this small could be written only three times a day


@contextlib.contextmanager
def static_claim(space, folder):
    """Only root may write to the folder, until the kubelet gives it to a pod's fsGroup."""
    folder.mkdir(mode=0o755)
    any_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    volume = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(folder)},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
    }
    checked(space.http.post("/api/v1/persistentvolumes", json={"metadata": {"name": space.name}, "spec": volume}))
    try:
        bound = light.claim_template("1Gi", storageClassName="", volumeName=space.name)
        space.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "cache"}} | bound)
        yield
    finally:
        space.http.delete(f"/api/v1/persistentvolumes/{space.name}")


@pytest.fixture
def space(new_space, tmp_path):
    made = new_space(**RESTRICTED)
    with static_claim(made, tmp_path / "volume"):
        yield made


def engine(**fields):
    return light.engine(securityContext=restricted(), **fields)


def overfill(space, pods, times):
    """Give each pod so many times the prompts that its memory holds, and return them all."""
    space.wait_sharing(*pods)
    count = times * space.sidecar(pods[0], "/v1/classes")["capacityBlocks"] // BLOCKS
    prompts = [(pod, f"{pod}/{number}") for number in range(count) for pod in pods]
    for pod, prompt in prompts:
        light.save(space, pod, prompt)
    return [prompt for _, prompt in prompts]


def test_scaling_to_zero_and_back_keeps_the_prompts(space, tmp_path):
    deployment = light.deployment("chat", engine(), replicas=3)
    own = {"securityContext": {"fsGroup": GROUP}, "terminationGracePeriodSeconds": 30}
    deployment["spec"]["template"]["spec"] |= own
    space.create(light.pool(disk=light.disk(CLAIM, "128Mi", writeRate=FAST)), deployment)
    old = rollouts.settled(space, 3)
    prompts = overfill(space, old, 3)

    space.patch("deployments", "chat", {"spec": {"replicas": 0}})
    until(lambda: not space.kubectl("get", "pods", "-l", "app=chat", "-o", "name").stdout)
    events = [rollouts.event_of(space, pod) for pod in old]
    space.patch("deployments", "chat", {"spec": {"replicas": 3}})
    new = rollouts.settled(space, 3)
    space.wait_sharing(*new)
    until(lambda: space.status().get("disk", {}).get("blocks", 0) >= 0.95 * len(prompts) * BLOCKS)

    assert rollouts.hit_share(space, new, prompts) >= 0.95
    assert {(kind, reason) for kind, reason, _ in events} == {("Normal", "HandOverFinished")}
    assert any("left" in message and "disk" in message for _, _, message in events)
    assert [space.get("pods", pod)["spec"]["securityContext"] for pod in new] == [{"fsGroup": GROUP}] * 3
    assert (tmp_path / "volume").stat().st_gid == GROUP
    space.wait_for("AllPodsSharing")
    assert not space.faults()


def test_an_empty_dir_gives_hits_and_does_not_get_an_engine_with_a_small_limit_evicted(space):
    its_disk = light.disk({"emptyDir": {"sizeLimit": "64Mi"}}, writeRate=FAST)
    space.create(light.pool(disk=its_disk))
    made = space.create(light.pod("a", engine(resources={"limits": {"ephemeral-storage": "16Mi"}})))
    prompts = overfill(space, ["a"], 8)  # twice what the disk holds

    def counted_by_the_kubelet():
        summary = checked(
            space.http.get(f"/api/v1/nodes/{space.get('pods', 'a')['spec']['nodeName']}/proxy/stats/summary")
        )
        [stats] = [each for each in summary["pods"] if each["podRef"]["uid"] == made["metadata"]["uid"]]
        return sum(each["usedBytes"] for each in stats.get("volume", []) if each["name"] == "kvpool-disk")

    resources = made["spec"]["initContainers"][-1]["resources"]
    assert [resources[side]["ephemeral-storage"] for side in ("requests", "limits")] == ["320Mi"] * 2
    until(lambda: counted_by_the_kubelet() > 48 << 20, 300)
    assert counted_by_the_kubelet() <= 64 << 20
    assert call(space, "a", "/load", prompts[len(prompts) * 3 // 4], BLOCKS) == BLOCKS
    assert space.sidecar("a", "/v1/stats")["diskHits"] == BLOCKS
    shown = until(lambda: (found := space.status().get("disk", {})).get("blocks") and found)
    print(shown)
    assert shown["blocks"] <= shown["capacityBlocks"]
    assert min(shown["bytes"], shown["writeRate"], shown["driveWritesPerDay"]) > 0
    assert is_ready(space.get("pods", "a"))
    assert not space.faults()


def test_a_volume_that_cannot_be_written_is_named_and_the_pod_shares_all_the_same(space):
    space.create(light.pool(disk=light.disk(CLAIM)), light.pod("a", engine()), light.pod("b", engine()))  # no fsGroup

    light.expect_sharing(space, "a", "b", "prompt")

    condition = space.wait_for("DiskUnhealthy")
    print(condition["message"])
    assert (condition["status"], "fsGroup" in condition["message"]) == ("True", True)
    until(lambda: "DiskUnhealthy" in space.faults())


def test_a_write_rate_that_holds_blocks_back_is_named(space):
    space.create(light.pool(disk=light.disk({"emptyDir": {}}, writeRate="1Ki")), light.pod("a", engine()))

    overfill(space, ["a"], 8)  # a day's allowance is 84Mi

    print(space.wait_for("DiskWritesLimited")["message"])


def test_a_disk_that_no_node_has_room_for_is_named(space):
    space.create(light.pool(disk=light.disk({"emptyDir": {}}, "100Ti")))
    space.create(light.pod("a", engine()))

    assert space.wait_for("InsufficientDisk")["status"] == "False"
