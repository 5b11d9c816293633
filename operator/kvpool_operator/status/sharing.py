"""Turn what is wrong with single pods into the `Sharing` condition, whose size does not depend on their number.

A rollout or a restart must raise no alarm. So pods that a rollout is about to replace are not diagnosed, and a
transient fault counts only once it has lasted for the grace period. Pods with the same fault share one sentence.
"""

import textwrap
from collections import defaultdict
from typing import NamedTuple

from kvpool_common.api.status import MemberStatus
from kvpool_operator.kube import names
from kvpool_operator.kube.models import KVPool, Pod
from kvpool_operator.status import rollouts
from kvpool_operator.status.advisories import SHOWN_IN_CONDITION, advisories
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.diagnosis import OUTDATED, STARTING, Diagnosis, diagnose
from kvpool_operator.status.vllm_upgrade import vllm_upgrade

GRACE_SECONDS = 15  # longer than sidecars take to come back after a restart of theirs or the metaserver's
_MAX_NAMES = 3
_MAX_CAUSES = 4
_MAX_TEXT = 600


class SharingStatus(NamedTuple):
    condition: Condition
    warnings: dict[Reason, str]  # one for each kind of fault, also those that the condition has no room for
    upgrade: str | None  # says that the pods run several releases of vLLM, even if the condition is about a fault


class SharingMonitor:
    """Evaluates one pool again and again. It remembers only since when each transient fault has been there."""

    def __init__(self) -> None:
        self._since: dict[tuple[str, Reason], float] | None = None

    def evaluate(self, pool: KVPool, pods: list[Pod], members: list[MemberStatus] | None, now: float) -> SharingStatus:
        running = rollouts.running(pods, members or [])
        leaving = rollouts.superseded(running)
        staying = [pod for pod in running if pod.metadata.name not in leaving]
        diagnoses = diagnose(pool, staying, members, now)
        if any(pod.metadata.deletion_timestamp for pod in pods):  # it is about to make room
            waits = (Reason.INSUFFICIENT_HUGEPAGES, Reason.INSUFFICIENT_MEMORY, Reason.INSUFFICIENT_DISK)
            diagnoses |= {name: STARTING for name, diagnosis in diagnoses.items() if diagnosis.reason in waits}
        diagnoses = self._after_grace(pool, diagnoses, now)

        starting = {
            name: diagnosis for name, diagnosis in diagnoses.items() if diagnosis.reason is Reason.PODS_STARTING
        }
        outdated = {name: diagnosis for name, diagnosis in diagnoses.items() if diagnosis is OUTDATED}
        causes = _causes({name: diagnoses[name] for name in diagnoses.keys() - starting.keys() - outdated.keys()})
        upgrade = vllm_upgrade(running, members or [])
        if members is None and not causes:
            message = "Pods use only their own blocks until the metaserver serves; the Ready condition says more."
            condition = Condition("Unknown", Reason.METASERVER_NOT_READY, message)
        elif causes:
            condition = Condition("False", causes[0][0], _message(causes))
        elif upgrade:
            message = f"{upgrade.summary} {_pod_names(upgrade.pods_to_go)}: yet to be replaced."
            condition = Condition("Unknown", Reason.UPGRADE_IN_PROGRESS, message)
        elif outdated:
            condition = Condition("Unknown", Reason.UPGRADE_IN_PROGRESS, _message(_causes(outdated | starting)))
        else:
            condition = _without_faults(pool, len(running), starting=starting, leaving=list(leaving))
        notices = [cause for of_one_kind in advisories(pool, staying, members or []) for cause in _causes(of_one_kind)]
        shown = [cause for cause in notices if cause[0] in SHOWN_IN_CONDITION]
        if shown and condition.status == "True":
            condition = Condition("True", shown[0][0], _message(shown))
        warnings = dict(reversed(causes + notices))  # of one reason's messages, the first wins
        return SharingStatus(condition, warnings, upgrade.summary if upgrade else None)

    def _after_grace(self, pool: KVPool, diagnoses: dict[str, Diagnosis], now: float) -> dict[str, Diagnosis]:
        """Count a pod as starting for as long as its transient fault is younger than the grace period."""
        keys = [(name, diagnosis.reason) for name, diagnosis in diagnoses.items() if diagnosis.transient]
        if self._since is None:  # the fault that an earlier operator has reported has had its grace
            self._since = {
                key: now - GRACE_SECONDS for key in keys if key[1] == pool.condition("Sharing").get("reason")
            }
        self._since = {key: self._since.get(key, now) for key in keys}
        return diagnoses | {name: STARTING for (name, _), since in self._since.items() if now - since < GRACE_SECONDS}


def _causes(diagnoses: dict[str, Diagnosis]) -> list[tuple[Reason, str]]:
    """Return a message for each distinct diagnosis: in the order of `Reason`, and then those of most pods first."""
    pods = defaultdict(list)
    for name, diagnosis in diagnoses.items():
        pods[diagnosis].append(name)
    ranked = sorted(
        pods, key=lambda diagnosis: (list(Reason).index(diagnosis.reason), -len(pods[diagnosis]), diagnosis.text)
    )
    return [(each.reason, f"{_pod_names(pods[each])}: {textwrap.shorten(each.text, _MAX_TEXT)}") for each in ranked]


def _message(causes: list[tuple[Reason, str]]) -> str:
    lines = [message for _, message in causes[:_MAX_CAUSES]]
    if omitted := causes[_MAX_CAUSES:]:
        lines.append(f"{len(omitted)} more causes will show once these are gone.")
    return " ".join(lines)


def _without_faults(pool: KVPool, pods: int, *, starting: dict[str, Diagnosis], leaving: list[str]) -> Condition:
    if leaving:
        message = f"{_pod_names(leaving)}: to be replaced by a rollout. {_message(_causes(starting))}"
        return Condition("Unknown", Reason.ROLLOUT_IN_PROGRESS, message.strip())
    if starting:
        return Condition("Unknown", Reason.PODS_STARTING, _message(_causes(starting)))
    if not pods:
        message = (
            f"No running pod has the label {names.POOL_LABEL}={pool.metadata.name}, as when a workload is scaled to "
            "zero. Pods join as they start, if their template has it among its labels."
        )
        return Condition("Unknown", Reason.NO_PODS, message)
    return Condition("True", Reason.ALL_PODS_SHARING, "Every labelled pod takes part.")


def _pod_names(pods: list[str]) -> str:
    more = f" and {len(pods) - _MAX_NAMES} more" if len(pods) > _MAX_NAMES else ""
    return f"{'Pods' if len(pods) > 1 else 'Pod'} {', '.join(sorted(pods)[:_MAX_NAMES])}{more}"
