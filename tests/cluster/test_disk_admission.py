"""No `spec.disk` gets a pod refused. These are dry runs; long/test_disk.py runs pods."""

import pytest

from harness.cluster import light
from harness.cluster.kube import Namespace, checked, until
from kvpool_operator.resources.containers import restricted

LEVEL = "pod-security.kubernetes.io/enforce"
PARKED = {"nodeSelector": {"kvpool-test": "nowhere"}}  # so that no metaserver takes a core
NFS = {"server": "files.invalid", "path": "/cache"}


def claim(name):
    return {"persistentVolumeClaim": {"claimName": name}}


def ephemeral(storage="1Gi", **spec):
    return {"ephemeral": {"volumeClaimTemplate": light.claim_template(storage, **spec)}}


@pytest.fixture(scope="module")
def space(http):
    made = Namespace.new(http)
    try:
        hard = {"requests.ephemeral-storage": "2Gi", "requests.storage": "3Gi"}
        made.create(
            {"kind": "ResourceQuota", "metadata": {"name": "team"}, "spec": {"hard": hard}},
            light.pool(metaserver=PARKED),
        )
        until(lambda: made.get("resourcequotas", "team")["status"].get("used"))
        waiting = light.claim_template("1Gi", storageClassName="later")
        made.create({"kind": "PersistentVolumeClaim", "metadata": {"name": "cache"}} | waiting)
        yield made
    finally:
        made.remove()


def admitted(space, level, disk):
    """Return the volume that the pod has gained, if any, and the warning."""
    space.kubectl("label", "namespace", space.name, f"{LEVEL}={level}", "--overwrite")
    for value in (None, disk):  # or the two would be merged
        space.patch("kvpools", "chat", {"spec": {"disk": value}})
    reply = space.post(light.pod("a", light.engine(securityContext=restricted())), dryRun="All")
    spec = checked(reply)["spec"]
    assert spec["initContainers"][-1]["name"] == "kvpool"
    return next((each for each in spec["volumes"] if each["name"] == "kvpool-disk"), {}), reply.headers.get("Warning")


@pytest.mark.parametrize(
    ("level", "volume"),
    [
        ("restricted", {"emptyDir": {"sizeLimit": "64Mi"}}),
        ("restricted", claim("cache")),
        ("restricted", ephemeral()),
        ("restricted", {"csi": {"driver": "local.example", "volumeAttributes": {"size": "1Gi"}}}),
        ("baseline", {"nfs": NFS}),
        ("privileged", {"hostPath": {"path": "/mnt/nvme", "type": "Directory"}}),
    ],
)
def test_a_pod_gains_a_volume_that_its_namespace_allows(space, level, volume):
    gained, warning = admitted(space, level, light.disk(volume))

    assert (gained.keys() - {"name"}, warning) == (volume.keys(), None)
    assert "kvpool-disk" not in str(space.get("deployments", "chat-metaserver"))


@pytest.mark.parametrize(
    ("level", "disk", "words"),
    [
        ("privileged", light.disk({"hostPath": {"path": "/mnt", "type": "Folder"}}), "Unsupported value"),
        ("privileged", light.disk({"nfs": {"path": "/cache"}}), "nfs.server: Required value"),
        ("privileged", light.disk({"nfs": NFS | {"sever": "a"}}), "sever: field not declared"),
        ("privileged", light.disk({"iscsi": {"lun": "one"}}), "expected numeric"),
        ("privileged", light.disk({"ephemeral": {}}), "volumeClaimTemplate: Required value"),
        ("privileged", light.disk(ephemeral(accessModes=[])), "at least 1 access mode"),
        ("baseline", light.disk({"hostPath": {"path": "/mnt"}}), "forbids hostPath"),
        ("restricted", light.disk({"nfs": NFS}), "forbids nfs"),
        ("restricted", light.disk({"emptyDir": {}}, "2Gi"), "ResourceQuota team leaves 2048Mi of ephemeral-storage"),
        ("restricted", light.disk(ephemeral("4Gi")), "ResourceQuota team has too little requests.storage"),
        ("restricted", light.disk(claim("missing")), "missing does not exist"),
    ],
)
def test_any_other_pod_is_admitted_with_a_sidecar_and_no_disk_and_is_told_why(space, level, disk, words):
    gained, warning = admitted(space, level, disk)

    assert (gained, "kvpool added no disk" in warning, words in warning) == ({}, True, True), warning
