"""Choose the Kubernetes Events that a pool's conditions call for."""

from typing import Literal, NamedTuple

from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.sharing import SharingStatus


class KubeEvent(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: Reason
    message: str


def events_for(ready: Condition, sharing: SharingStatus) -> set[KubeEvent]:
    """Return all that hold at present. States that pass by themselves, such as a start or a rollout, have none."""
    events = {KubeEvent("Warning", reason, message) for reason, message in sharing.warnings.items()}
    for condition in (ready, sharing.condition):
        if condition.status == "True":
            events.add(KubeEvent("Normal", condition.reason, condition.message))
    if ready.reason in (Reason.APPLY_FAILED, Reason.METASERVER_UNREACHABLE):
        events.add(KubeEvent("Warning", ready.reason, ready.message))
    return events
