"""Choose the Kubernetes Events that a pool's conditions call for."""

from typing import Literal, NamedTuple

from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.sharing import SharingStatus


class KubeEvent(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: Reason
    message: str


def events_for(ready: Condition, sharing: SharingStatus) -> set[KubeEvent]:
    """Return all that hold at present. A start or a rollout has none, unless it changes the release of vLLM."""
    events = {KubeEvent("Warning", reason, message) for reason, message in sharing.warnings.items()}
    for condition in (ready, sharing.condition):
        if condition.status == "True":
            events.add(KubeEvent("Normal", condition.reason, condition.message))
    if sharing.upgrade:
        events.add(KubeEvent("Normal", Reason.UPGRADE_IN_PROGRESS, sharing.upgrade))
    if ready.reason in (Reason.APPLY_FAILED, Reason.METASERVER_UNREACHABLE):
        events.add(KubeEvent("Warning", ready.reason, ready.message))
    return events
