"""Tell the pods that are here to stay from those on their way out, whose faults need no cure."""

from kvpool_common.api.status import MemberStatus
from kvpool_operator.kube.models import Pod

_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io"
_REVISION_LABELS = (f"{_LEADER_WORKER_SET}/template-revision-hash", "pod-template-hash", "controller-revision-hash")


def running(pods: list[Pod], members: list[MemberStatus]) -> list[Pod]:
    """A pod that its kubelet ends, as in a node's shutdown, is not deleted. Only its sidecar says that it leaves."""
    handing_over = {member.name for member in members if member.hand_over}
    return [
        pod
        for pod in pods
        if not pod.metadata.deletion_timestamp
        and pod.status.phase not in ("Succeeded", "Failed")
        and pod.metadata.name not in handing_over
    ]


def superseded(pods: list[Pod]) -> set[str]:
    """Name the pods whose workload has since begun to use another template.

    A template is as old as its oldest pod: in a rollout that is stuck, the old one still replaces pods that are lost.
    """
    by_age = sorted(pods, key=lambda pod: pod.metadata.created)
    templates_by_age = dict.fromkeys((_workload(pod), _revision(pod)) for pod in by_age)
    newest = dict(templates_by_age.keys())  # the last of each workload wins
    return {pod.metadata.name for pod in pods if _revision(pod) != newest[_workload(pod)]}


def _revision(pod: Pod) -> str:
    return next((pod.metadata.labels[label] for label in _REVISION_LABELS if label in pod.metadata.labels), "")


def _workload(pod: Pod) -> tuple[str, str]:
    if name := pod.metadata.labels.get(f"{_LEADER_WORKER_SET}/name"):
        return "LeaderWorkerSet", name
    for owner in pod.metadata.owner_references:
        return owner.kind, owner.name.removesuffix(f"-{_revision(pod)}")  # a ReplicaSet is DEPLOYMENT-REVISION
    return "Pod", pod.metadata.name
