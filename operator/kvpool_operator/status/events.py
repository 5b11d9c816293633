"""Choose the Kubernetes Events that a pool's conditions call for."""

from typing import Literal, NamedTuple

from kvpool_operator.kube import names
from kvpool_operator.kube.models import Json, KVPool, timestamp
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.sharing import SharingStatus

_WARNINGS_OF_READY = Reason.APPLY_FAILED, Reason.METASERVER_UNREACHABLE, Reason.METASERVER_MEMORY_LOW


class KubeEvent(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: Reason
    message: str

    def manifest(self, pool: KVPool, *, name: str, now: float) -> Json:
        namespace = pool.metadata.namespace
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name, "namespace": namespace},
            "involvedObject": pool.reference | {"namespace": namespace},
            "type": self.type,
            "reason": self.reason.value,
            "message": self.message,
            "source": {"component": names.OPERATOR},
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }


def events_for(ready: Condition, sharing: SharingStatus) -> set[KubeEvent]:
    """Return all that hold at present. A start or a rollout has none, unless it changes the release of vLLM."""
    events = {KubeEvent("Warning", reason, message) for reason, message in sharing.warnings.items()}
    for condition in (ready, sharing.condition):
        if condition.reason in _WARNINGS_OF_READY:
            events.add(KubeEvent("Warning", condition.reason, condition.message))
        elif condition.status == "True" and condition.reason not in sharing.warnings:
            events.add(KubeEvent("Normal", condition.reason, condition.message))
    if sharing.upgrade:
        events.add(KubeEvent("Normal", Reason.UPGRADE_IN_PROGRESS, sharing.upgrade))
    return events
