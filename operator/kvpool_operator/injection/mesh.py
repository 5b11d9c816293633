"""The annotations that keep NIXL's ports out of a service mesh.

Proxies would copy every block twice more, and would hide the peer's address. A pod outside any mesh gets the
annotations too, since a mesh's webhook may run after ours.
"""

from kvpool_operator.kube.models import KVPool

_ISTIO = ("traffic.sidecar.istio.io/excludeInboundPorts", "traffic.sidecar.istio.io/excludeOutboundPorts")
_LINKERD = ("config.linkerd.io/skip-inbound-ports", "config.linkerd.io/skip-outbound-ports")
ANNOTATIONS = (*_ISTIO, *_LINKERD)


def exclusions(pool: KVPool, of_pod: dict[str, str], of_namespace: dict[str, str]) -> dict[str, str]:
    """Return the four annotations, each with NIXL's ports after those that the user has excluded."""
    # Linkerd falls back on the namespace's list, which one on the pod would hide.
    theirs = {name: of_namespace[name] for name in _LINKERD if name in of_namespace} | of_pod
    ours = [str(port) for port in pool.spec.sidecar.nixl_ports]  # one by one, since Istio takes no ranges
    merged = {}
    for name in ANNOTATIONS:
        listed = [entry.strip() for entry in theirs.get(name, "").split(",") if entry.strip()]
        merged[name] = ",".join(listed + [port for port in ours if port not in listed])
    return merged
