"""Choose the Events that tell of finished hand-overs. No I/O and no clock.

Each hand-over gets one Event, however often the operator restarts. The status names the latest one posted, since the
metaserver remembers a hand-over for longer than the API server keeps its Event. And an Event's name follows from its
hand-over, so the API server refuses a second one if the operator ended before it had written that status.
"""

import hashlib
import textwrap

from kvpool_common.api.hand_over import EXIT_SECONDS, HandOver, Loss
from kvpool_operator.kube.models import KVPool
from kvpool_operator.status.conditions import Reason
from kvpool_operator.status.events import KubeEvent

LAST_EVENT_FIELD = "lastHandOverEvent"

_MAX_MESSAGE = 1000
_NEEDS_NO_CURE = (Loss.NO_ROOM, Loss.NO_TAKER)
_CURES: dict[str, str] = {
    Loss.INTERRUPTED: (
        "Delete pods without --force, and give drains and node shutdowns the pod's whole "
        "terminationGracePeriodSeconds. A service mesh's proxy must outlast the sidecar."
    ),
    Loss.NO_DIRECTORY: (
        "Keep the metaserver up while pods leave: spec.metaserver.nodeSelector can keep it off the nodes that you "
        "drain. A service mesh's proxy must outlast the sidecar."
    ),
}


def events_to_post(pool: KVPool, hand_overs: list[HandOver]) -> dict[str, KubeEvent]:
    """Return the Events that come after the last one posted, by name and oldest first."""
    due: dict[str, HandOver] = {}
    for hand_over in hand_overs:
        name = _event_name(pool, hand_over)
        if name == pool.status.get(LAST_EVENT_FIELD):
            due.clear()
        elif hand_over.had_blocks:
            due[name] = hand_over
    return {name: _event(pool, hand_over) for name, hand_over in due.items()}


def _event_name(pool: KVPool, hand_over: HandOver) -> str:
    digest = hashlib.sha256(f"{pool.metadata.uid}/{hand_over.id}".encode()).hexdigest()
    return f"kvpool-hand-over-{digest[:20]}"


def _event(pool: KVPool, hand_over: HandOver) -> KubeEvent:
    said = f"Pod {hand_over.name}: {hand_over.describe()}"
    if not hand_over.lost or hand_over.cause in _NEEDS_NO_CURE:
        return KubeEvent("Normal", Reason.HAND_OVER_FINISHED, textwrap.shorten(said, _MAX_MESSAGE))
    cures = [_CURES.get(hand_over.cause, "")]
    if hand_over.cause == Loss.NO_TIME or hand_over.grace_seconds_needed:
        cures.insert(0, _more_time(pool, hand_over.grace_seconds_needed))
    return KubeEvent("Warning", Reason.HAND_OVER_CUT_SHORT, textwrap.shorten(" ".join([said, *cures]), _MAX_MESSAGE))


def _more_time(pool: KVPool, grace_seconds: int | None) -> str:
    """The pod is gone, and its grace period with it, so name each limit that could stand in the way."""
    limit = pool.spec.hand_over_seconds
    if grace_seconds is None:
        also = "" if limit is None else ", and the pool's spec.handOverSeconds"
        return f"Raise terminationGracePeriodSeconds in the pod template{also}."
    seconds = grace_seconds - EXIT_SECONDS
    also = f", and the pool's spec.handOverSeconds at least {seconds}" if limit is not None and limit < seconds else ""
    return f"Make terminationGracePeriodSeconds in the pod template at least {grace_seconds}{also}."
