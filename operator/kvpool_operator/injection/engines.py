"""Tell a pod's engines from its other containers, when no annotation names them.

An engine is handed the pool, so a device that is not known to be an accelerator does not make one.
"""

import re

from kvpool_operator.kube.models import Container, Pod, amount

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"

# A mesh may put its proxy first, so that it starts first.
_MESH_PROXIES = {"istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane", "envoy-sidecar"}

_ACCELERATORS = (
    r".+/.*gpu.*",  # nvidia.com/gpu and gpu.shared, amd.com/gpu, and the shares of HAMi, Volcano and the clouds
    r"nvidia\.com/mig-.+",
    r"amd\.com/[a-z]px_nps\d",  # partitions
    r"gpu\.intel\.com/.+",
    r"habana\.ai/gaudi",
    r"aws\.amazon\.com/neuron.*",
    r"google\.com/tpu|cloud-tpus\.google\.com/.+",
    r"huawei\.com/ascend.+",
    r"ibm\.com/(spyre|aiu).*",
    r"cambricon\.com/mlu.*",
    r"hygon\.com/dcu.*",
)
_ACCELERATOR = re.compile("|".join(_ACCELERATORS), re.IGNORECASE)
# Such devices are often named after the GPU that they serve, as in gpu-nic0 or i915_monitoring.
_OTHER_DEVICE = re.compile(
    r"rdma|roce(?!s)|infiniband|sriov|dranet|network|gpudirect|monitoring|(?<![a-z])(nics?|efa|ib)(?![a-z])",
    re.IGNORECASE,
)


def likely_engines(pod: Pod) -> list[Container]:
    """Return the containers that ask for an accelerator, or else the pod's default container."""
    if accelerated := [container for container in pod.spec.containers if _asks_for_accelerator(container)]:
        return accelerated
    candidates = [container for container in pod.spec.containers if container.name not in _MESH_PROXIES]
    default = pod.metadata.annotations.get(_DEFAULT_CONTAINER)
    return [container for container in candidates if container.name == default] or candidates[:1]


def _asks_for_accelerator(container: Container) -> bool:
    resources = container.resources
    # Charts write `nvidia.com/gpu: 0` for none.
    asked = [name for name, count in (resources.requests | resources.limits).items() if amount(count) > 0]
    if any(_ACCELERATOR.fullmatch(name) and not _OTHER_DEVICE.search(name) for name in asked):
        return True
    return any(_may_be_accelerator(claim.request or claim.name) for claim in resources.claims)


def _may_be_accelerator(claim: str) -> bool:
    """A pod does not say what a claim is for, so all count but those that are named for a network device alone."""
    return bool(re.search("[gt]pu|accel", claim)) or not _OTHER_DEVICE.search(claim)
