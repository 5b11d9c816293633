"""What `spec.disk` adds to a pod, when a pod must do without, and what the status says of it.

tests/cluster has the API server's verdict.
"""

import asyncio
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock, patch

import msgspec
import pytest

from kvpool_cli.commands.sidecar import command
from kvpool_common.api.sidecar_memory import memory_for_disk
from kvpool_operator.injection.inject import injected
from kvpool_operator.injection.pod_settings import pod_settings
from kvpool_operator.injection.stamp import changed_since, stamp
from kvpool_operator.injection.webhook import admit, mesh_annotations
from kvpool_operator.kube.api import ApiError
from kvpool_operator.kube.models import NO_RULES, Claim, ObjectMeta, amount
from tests.unit.operator.builders import (
    IMAGE,
    engine,
    lasting,
    limit_range,
    manifest,
    member,
    pod,
    pool,
    quota,
    unscheduled,
)

GI, SCRATCH = 1 << 30, "ephemeral-storage"
EMPTY_DIR = {"emptyDir": {}}
HOST_PATH = {"hostPath": {"path": "/mnt/nvme"}}
NFS = {"nfs": {"server": "files", "path": "/"}}
CLAIM = {"persistentVolumeClaim": {"claimName": "cache"}}
CSI = {"csi": {"driver": "local.example"}}
TEMPLATE = {"spec": {"storageClassName": "nvme", "resources": {"requests": {"storage": "100Gi"}}}}
EPHEMERAL = {"ephemeral": {"volumeClaimTemplate": TEMPLATE}}


def with_disk(volume=EMPTY_DIR, sidecar=None, **disk):
    return pool(disk={"size": "100Gi", "volume": volume} | disk, sidecar=sidecar or {})


def sidecar_of(made):
    return made["spec"]["initContainers"][-1]


def claim(phase="Bound", age=3600, metadata=None, **spec):
    created = {"creationTimestamp": (datetime.now(UTC) - timedelta(seconds=age)).isoformat()}
    return msgspec.convert({"metadata": created | (metadata or {}), "spec": spec, "status": {"phase": phase}}, Claim)


def admitted(its_pool, new=None, *, level=None, rules=NO_RULES, claims=None, refusal=None):
    api = AsyncMock()
    api.pool.return_value, api.rules.return_value = its_pool, rules
    labels = {"pod-security.kubernetes.io/enforce": level} if level else {}
    api.namespace.return_value = ObjectMeta("llm", labels=labels)
    api.claim.side_effect = claims or [claim()]
    api.apply.side_effect = refusal
    with patch("asyncio.sleep", AsyncMock()):
        assert asyncio.run(mesh_annotations(new or manifest(), api))
        return asyncio.run(admit(new or manifest(), api, IMAGE))


@pytest.mark.parametrize("volume", [EMPTY_DIR, HOST_PATH, NFS, CLAIM, CSI, EPHEMERAL])
@pytest.mark.parametrize("context", [{}, {"fsGroup": 7}])
def test_only_the_sidecar_mounts_the_volume_and_the_pods_group_stays(volume, context):
    spec = injected(manifest(securityContext=context), with_disk(volume), IMAGE)["spec"]

    assert {"name": "kvpool-disk"} | volume in spec["volumes"]
    assert [
        (container["name"], mount["readOnly"])
        for container in spec["initContainers"] + spec["containers"]
        for mount in container["volumeMounts"]
        if mount["name"] == "kvpool-disk"
    ] == [("kvpool", False)]
    assert spec["securityContext"] == context


@pytest.mark.parametrize(
    ("its_pool", "write_rate", "ephemeral"),
    [
        (with_disk(EMPTY_DIR), None, True),
        (with_disk(EPHEMERAL), None, True),
        (with_disk(CLAIM, writeRate="1.5Mi"), 3 << 19, False),
    ],
)
def test_the_sidecars_command_reads_the_disks_settings(monkeypatch, its_pool, write_rate, ephemeral):
    sidecar = sidecar_of(injected(manifest(), its_pool, IMAGE))
    for variable in sidecar["env"]:
        if variable["name"].startswith("KVPOOL_DISK"):
            monkeypatch.setenv(variable["name"], variable["value"])

    read = command.make_context("sidecar", sidecar["args"][1:]).params

    assert (read["disk_dir"], read["disk_size"]) == ("/kvpool/disk", 100 * GI)
    assert (read["disk_write_rate"], read["disk_ephemeral"]) == (write_rate, ephemeral)


def test_a_claim_costs_memory_and_no_ephemeral_storage():
    before, after = (sidecar_of(injected(manifest(), of, IMAGE))["resources"] for of in (pool(), with_disk(CLAIM)))

    for side in ("requests", "limits"):
        assert after[side].keys() == before[side].keys()
        assert amount(after[side]["memory"]) - amount(before[side]["memory"]) == memory_for_disk(100 * GI)


def scratch(limit):
    return {"resources": {"limits": {SCRATCH: limit}}}


@pytest.mark.parametrize(
    ("new", "limit"),
    [
        (manifest(), None),
        (manifest(engine(resources={"requests": {SCRATCH: "1Gi"}})), None),
        (manifest(engine(**scratch("1Gi"))), "102757Mi"),
        (manifest(engine(), engine("logs", **scratch("1Gi"))), "102757Mi"),
        (manifest(initContainers=[engine("proxy", restartPolicy="Always", **scratch("1Gi"))]), "102757Mi"),
        (manifest(engine(**scratch("1Gi")), initContainers=[engine("download", **scratch("3Gi"))]), "104805Mi"),
    ],
)
def test_an_empty_dir_is_requested_and_raises_the_pods_limit_only_if_it_has_one(new, limit):
    resources = sidecar_of(injected(new, with_disk(), IMAGE))["resources"]

    assert (resources["requests"][SCRATCH], resources["limits"].get(SCRATCH)) == ("102757Mi", limit)


def test_a_small_default_limit_does_not_cap_the_disk():
    rules = limit_range(default={SCRATCH: "1Gi"}, defaultRequest={SCRATCH: "1Gi"})

    made = injected(manifest(engine(**scratch("1Gi"))), with_disk(), IMAGE, rules=rules)

    assert sidecar_of(made)["resources"]["limits"][SCRATCH] == "102757Mi"


@pytest.mark.parametrize(("size_limit", "used"), [("100Gi", 100 * GI - (101 << 20)), ("101Gi", 100 * GI)])
def test_the_sidecar_stays_clear_of_an_empty_dirs_size_limit(size_limit, used):
    made = injected(manifest(), with_disk({"emptyDir": {"sizeLimit": size_limit}}), IMAGE)

    assert {"name": "KVPOOL_DISK_SIZE", "value": str(used)} in sidecar_of(made)["env"]


@pytest.mark.parametrize(("volume", "listed"), [(EMPTY_DIR, True), (HOST_PATH, True), (CLAIM, False)])
def test_a_local_disk_does_not_keep_the_autoscaler_from_removing_the_node(volume, listed):
    annotations = injected(manifest(), with_disk(volume), IMAGE)["metadata"]["annotations"]

    assert ("kvpool-disk" in annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"]) == listed


def test_each_change_of_the_disk_needs_a_restart_and_another_spelling_does_not():
    pools = [pool(), with_disk(), with_disk(size="1Ti"), with_disk(CLAIM), with_disk(writeRate="1Mi")]
    settings = [pod_settings(pod("a"), each) for each in pools]

    for then in settings:
        assert [changed_since(now, stamp(then)) for now in settings] == [["disk"] * (now != then) for now in settings]
    assert changed_since(pod_settings(pod("a"), with_disk(size=100 * GI)), stamp(settings[1])) == []
    assert "disk" not in stamp(settings[0])


@pytest.mark.parametrize(
    ("volume", "cluster"),
    [
        *[(volume, {"level": "restricted"}) for volume in (EMPTY_DIR, CLAIM, CSI, EPHEMERAL)],
        (NFS, {"level": "baseline"}),
        (HOST_PATH, {"level": "privileged"}),
        (HOST_PATH, {}),
        (CLAIM, {"claims": [None, None, claim("Pending", age=1)]}),
        (CLAIM, {"claims": [claim("Pending", storageClassName="waits-for-a-pod")]}),
        (CLAIM, {"rules": quota({SCRATCH: "1Gi", "requests.storage": "1Gi"})}),
        (EPHEMERAL, {"rules": quota({"requests.storage": "200Gi"}, {"requests.storage": "100Gi"})}),
        (EPHEMERAL, {"rules": limit_range("PersistentVolumeClaim", min={"storage": "1Gi"})}),
    ],
)
def test_a_disk_that_does_no_harm_is_injected(volume, cluster):
    made, outcome, warning = admitted(with_disk(volume), **cluster)

    assert (made["spec"]["volumes"][-1], outcome, warning) == ({"name": "kvpool-disk"} | volume, "injected", None)


OF_CLASS = "nvme.storageclass.storage.k8s.io/persistentvolumeclaims"
LIMITED = manifest(engine(**scratch("1Gi")))


@pytest.mark.parametrize(
    ("volume", "cluster", "words"),
    [
        (HOST_PATH, {"level": "baseline"}, "level baseline, which forbids hostPath"),
        (HOST_PATH, {"level": "restricted"}, "level restricted, which forbids hostPath"),
        (NFS, {"level": "restricted"}, "level restricted, which forbids nfs"),
        (NFS, {"refusal": ApiError("nfs.path: Required value", 422)}, "dry run: nfs.path: Required value."),
        (NFS, {"refusal": ApiError("timed out")}, "could not check"),
        (CLAIM, {"claims": lambda *_: None}, "cache does not exist"),
        (CLAIM, {"claims": ApiError("forbidden", 403)}, "could not check"),
        (CLAIM, {"claims": [claim(metadata={"deletionTimestamp": "2020-01-01T00:00:00Z"})]}, "being deleted"),
        (CLAIM, {"claims": [claim("Pending")]}, "cache is Pending"),
        (CLAIM, {"claims": [claim("Lost")]}, "cache is Lost"),
        (CLAIM, {"claims": [claim(volumeMode="Block")]}, "raw block device"),
        (CLAIM, {"claims": [claim(accessModes=["ReadWriteOncePod"])]}, "second pod would stay Pending"),
        (CLAIM, {"new": manifest(volumes=[{"name": "models"} | CLAIM])}, "models already has the claim cache"),
        (EMPTY_DIR, {"new": manifest(volumes=[{"name": "kvpool-disk"} | NFS])}, "of its own named kvpool-disk"),
        (EMPTY_DIR, {"rules": quota({SCRATCH: "50Gi"})}, "team leaves 51200Mi of ephemeral-storage"),
        (EMPTY_DIR, {"new": LIMITED, "rules": quota({f"limits.{SCRATCH}": "101Gi"})}, "team leaves 102400Mi"),
        (EMPTY_DIR, {"new": LIMITED, "rules": limit_range(max={SCRATCH: "2Gi"})}, "range leaves 2048Mi"),
        (CLAIM, {"rules": limit_range(max={"memory": "1300Mi"})}, "range leaves 1300Mi of memory"),
        (EPHEMERAL, {"rules": quota({"requests.storage": "99Gi"})}, "too little requests.storage"),
        (EPHEMERAL, {"rules": quota({OF_CLASS: 2}, {OF_CLASS: 2})}, f"too little {OF_CLASS}"),
        (EPHEMERAL, {"rules": limit_range("PersistentVolumeClaim", max={"storage": "1Gi"})}, "range forbids a claim"),
    ],
)
def test_a_disk_that_would_harm_the_pod_is_left_out_and_the_status_says_why(volume, cluster, words):
    made, outcome, warning = admitted(with_disk(volume), **cluster)

    assert made["spec"] == admitted(pool(), **cluster).pod["spec"]
    assert (outcome, warning.startswith("kvpool added no disk."), words in warning) == ("injected", True, True)
    sharing = lasting([pod("a", base=made)], [member("a")], with_disk(volume))
    assert sharing.condition[:2] == ("True", "DiskNotInjected")
    assert words in sharing.warnings["DiskNotInjected"]


@pytest.mark.parametrize("limits", [{"memory": "1200Mi"}, {SCRATCH: "100Gi"}])
def test_a_disk_that_the_users_own_limit_cannot_hold_is_left_out(limits):
    assert "Remove that limit" in admitted(with_disk(sidecar={"resources": {"limits": limits}})).warning


def test_a_copy_of_a_pod_that_had_no_disk_gets_one():
    made = admitted(with_disk(), manifest(annotations={"no-disk": "It was full."})).pod

    assert "kvpool.io/no-disk" not in made["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("notices", "reasons"),
    [
        ({"disk": "It is full."}, ["DiskUnhealthy"]),
        ({"diskWriteRate": "Raise it."}, ["DiskWritesLimited"]),
        ({"diskWriteRate": "Raise it.", "disk": "It is slow."}, ["DiskUnhealthy", "DiskWritesLimited"]),
    ],
)
def test_a_pod_whose_disk_is_in_trouble_shares_and_is_named_with_the_cause(notices, reasons):
    sharing = lasting([pod("a", with_disk())], [member("a", notices=notices)], with_disk())

    assert sharing.condition[:2] == ("True", reasons[0])
    assert all(f"Pod a: {text}" in sharing.condition.message for text in notices.values())
    assert sharing.warnings.keys() == set(reasons)


NOT_MOUNTED = {"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}


@pytest.mark.parametrize(
    ("its_pool", "status", "reason", "words"),
    [
        (with_disk(), unscheduled(SCRATCH), "InsufficientDisk", "Lower spec.disk.size"),
        (with_disk(), unscheduled(f"{SCRATCH}, 3 Insufficient memory"), "InsufficientDisk", "Lower spec.disk.size"),
        (with_disk(CLAIM), unscheduled(SCRATCH), "PodsStarting", "The scheduler says"),
        (with_disk(NFS), NOT_MOUNTED, "PodsStarting", "fails to mount"),
        (pool(), NOT_MOUNTED, "PodsStarting", "not sharing yet"),
    ],
)
def test_the_disk_is_named_only_if_it_may_be_what_keeps_a_pod_from_starting(its_pool, status, reason, words):
    condition = lasting([pod("a", its_pool, status=status)], [], its_pool).condition

    assert (condition.reason, words in condition.message) == (reason, True)
