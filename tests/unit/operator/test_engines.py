"""Which containers get the pool, and what a service mesh is told."""

import pytest

from kvpool_operator.injection import mesh
from kvpool_operator.injection.inject import injected
from tests.unit.operator.builders import IMAGE, engine, manifest, pool

DEFAULT = "kubectl.kubernetes.io/default-container"
NIXL = "7472,7473,7474,7475,7476,7477,7478,7479"
ISTIO_IN, ISTIO_OUT = (f"traffic.sidecar.istio.io/exclude{way}boundPorts" for way in ("In", "Out"))
LINKERD_IN, LINKERD_OUT = (f"config.linkerd.io/skip-{way}bound-ports" for way in ("in", "out"))


def annotated(pod, annotations):
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}


def changed(*containers, annotations=None):
    """The names of the containers that injection changes in any way."""
    after = injected(annotated(manifest(*containers), annotations or {}), pool(), IMAGE)["spec"]["containers"]
    return [now["name"] for now, before in zip(after, containers, strict=True) if now != before]


def asking(name, resource, count=1):
    return engine(name, resources={"limits": {resource: count}})


@pytest.mark.parametrize(
    "resource",
    [
        *("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb.shared"),
        *("nvidia.com/gpumem", "volcano.sh/vgpu-number", "aliyun.com/gpu-mem", "amd.com/gpu", "amd.com/cpx_nps4"),
        *("gpu.intel.com/i915", "gpu.intel.com/xe", "habana.ai/gaudi", "google.com/tpu", "huawei.com/Ascend910"),
        *("aws.amazon.com/neuron", "aws.amazon.com/neuroncore", "ibm.com/spyre_pf"),
    ],
)
def test_the_containers_that_ask_for_an_accelerator_are_the_engines(resource):
    assert changed(engine("router"), asking("dp0", resource), asking("dp1", resource, "2")) == ["dp0", "dp1"]


@pytest.mark.parametrize(
    ("resource", "count"),
    [
        *[(name, 1) for name in ("rdma/hca", "rdma/gpu_ib", "vpc.amazonaws.com/efa", "nvidia.com/hostdev")],
        *[(name, 1) for name in ("networking.gke.io.networks/gpu-nic0", "gpu.intel.com/i915_monitoring")],
        *[(name, 1) for name in ("amd.com/nic", "smarter-devices/fuse", "cpu")],
        ("hugepages-2Mi", "1Gi"),
        ("nvidia.com/gpu", "0"),
    ],
)
def test_no_other_device_makes_an_engine(resource, count):
    assert changed(engine("vllm"), asking("helper", resource, count)) == ["vllm"]


@pytest.mark.parametrize(
    ("claim", "counts"),
    [
        *[({"name": name}, True) for name in ("gpu", "devices", "default", "gpu-and-rdma", "coprocessor")],
        *[({"name": name}, False) for name in ("rdma", "nic-0", "efa")],
        ({"name": "gpu-and-rdma", "request": "rdma"}, False),
    ],
)
def test_a_claim_counts_unless_it_is_named_for_a_network_device(claim, counts):
    claiming = engine("claiming", resources={"claims": [claim]})
    assert changed(engine("first"), claiming) == ["claiming" if counts else "first"]


@pytest.mark.parametrize(
    ("names", "default", "expected"),
    [
        (["vllm", "logs"], None, "vllm"),
        (["router", "vllm"], "vllm", "vllm"),
        (["vllm", "logs"], "gone", "vllm"),
        (["istio-proxy", "vllm", "logs"], None, "vllm"),
        (["linkerd-proxy", "vllm"], "linkerd-proxy", "vllm"),
    ],
)
def test_without_an_accelerator_the_default_container_is_the_engine(names, default, expected):
    assert changed(*map(engine, names), annotations={DEFAULT: default} if default else {}) == [expected]


def test_the_annotation_wins_over_an_accelerator_and_that_over_the_default_container():
    containers = engine("router"), asking("vllm", "nvidia.com/gpu")
    assert changed(*containers, annotations={DEFAULT: "router"}) == ["vllm"]
    assert changed(*containers, annotations={"kvpool.io/containers": "router"}) == ["router"]


def test_both_meshes_are_told_each_of_nixls_ports_in_both_directions():
    annotations = injected(manifest(), pool(sidecar={"port": 9000}), IMAGE)["metadata"]["annotations"]
    for name in (ISTIO_IN, ISTIO_OUT, LINKERD_IN, LINKERD_OUT):
        assert annotations[name] == "9002,9003,9004,9005,9006,9007,9008,9009"


def test_the_users_exclusions_are_kept_and_excluding_twice_changes_nothing():
    of_pod = {ISTIO_IN: "15020, 7472,", LINKERD_IN: "100-200"}
    of_namespace = {LINKERD_IN: "25", LINKERD_OUT: "443", ISTIO_OUT: "1"}

    once = mesh.exclusions(pool(), of_pod, of_namespace)

    assert once == {
        ISTIO_IN: f"15020,{NIXL}",
        ISTIO_OUT: NIXL,  # Istio reads none from a namespace
        LINKERD_IN: f"100-200,{NIXL}",
        LINKERD_OUT: f"443,{NIXL}",
    }
    assert mesh.exclusions(pool(), once, of_namespace) == once
