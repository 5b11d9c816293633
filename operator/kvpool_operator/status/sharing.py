"""Turn what is wrong with single pods into the `Sharing` condition, whose size does not depend on their number."""

import textwrap
from collections import defaultdict
from typing import NamedTuple

from kvpool_operator.kube import names
from kvpool_operator.kube.models import KVPool, Pod
from kvpool_operator.status import rollouts
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.diagnosis import OUTDATED, STARTING, Finding, diagnose
from kvpool_operator.status.metaserver_client import Member

PATIENCE_SECONDS = 15  # longer than sidecars take to come back after a restart of theirs or the metaserver's
_MAX_NAMES = 3
_MAX_CAUSES = 4
_MAX_TEXT = 600


class Verdict(NamedTuple):
    condition: Condition
    warnings: dict[Reason, str]  # one for each kind of fault, also those that the condition has no room for


class Sharing:
    """Judges one pool again and again. It remembers only since when each fault that may pass has been there."""

    def __init__(self) -> None:
        self._since: dict[tuple[str, Reason], float] = {}

    def judge(self, pool: KVPool, pods: list[Pod], members: list[Member] | None, now: float) -> Verdict:
        running = rollouts.running(pods)
        leaving = rollouts.superseded(running)
        staying = [pod for pod in running if pod.metadata.name not in leaving]
        findings = diagnose(pool, staying, members, now)
        if any(pod.metadata.deletion_timestamp for pod in pods):  # it is about to make room
            waits = (Reason.INSUFFICIENT_HUGEPAGES, Reason.INSUFFICIENT_MEMORY)
            findings |= {name: STARTING for name, finding in findings.items() if finding.reason in waits}
        findings = self._lasting(findings, now)

        starting = {name: finding for name, finding in findings.items() if finding.reason is Reason.PODS_STARTING}
        outdated = {name: finding for name, finding in findings.items() if finding is OUTDATED}
        causes = _causes({name: findings[name] for name in findings.keys() - starting.keys() - outdated.keys()})
        if members is None and not causes:
            message = "Pods use only their own blocks until the metaserver serves; the Ready condition says more."
            condition = Condition("Unknown", Reason.METASERVER_NOT_READY, message)
        elif causes:
            condition = Condition("False", causes[0][0], _told(causes))
        elif outdated:
            condition = Condition("Unknown", Reason.UPGRADE_IN_PROGRESS, _told(_causes(outdated | starting)))
        else:
            condition = _sound(pool, len(running), starting=starting, leaving=list(leaving))
        remarks = _causes(
            {
                member.name: Finding(Reason.CHECKPOINTS_OFF, member.notices["checkpointsOff"])
                for member in members or []
                if "checkpointsOff" in member.notices
            }
        )
        return Verdict(condition, dict(reversed(causes + remarks)))

    def _lasting(self, findings: dict[str, Finding], now: float) -> dict[str, Finding]:
        keys = [(name, finding.reason) for name, finding in findings.items() if finding.may_pass]
        self._since = {key: self._since.get(key, now) for key in keys}
        return findings | {name: STARTING for (name, _), since in self._since.items() if now - since < PATIENCE_SECONDS}


def _causes(findings: dict[str, Finding]) -> list[tuple[Reason, str]]:
    pods = defaultdict(list)
    for name, finding in findings.items():
        pods[finding].append(name)
    ranked = sorted(pods, key=lambda finding: (list(Reason).index(finding.reason), -len(pods[finding]), finding.text))
    return [(each.reason, f"{_named(pods[each])}: {textwrap.shorten(each.text, _MAX_TEXT)}") for each in ranked]


def _told(causes: list[tuple[Reason, str]]) -> str:
    lines = [message for _, message in causes[:_MAX_CAUSES]]
    if untold := causes[_MAX_CAUSES:]:
        lines.append(f"{len(untold)} more causes will show once these are gone.")
    return " ".join(lines)


def _sound(pool: KVPool, pods: int, *, starting: dict[str, Finding], leaving: list[str]) -> Condition:
    if leaving:
        message = f"{_named(leaving)}: to be replaced by a rollout. {_told(_causes(starting))}"
        return Condition("Unknown", Reason.ROLLOUT_IN_PROGRESS, message.strip())
    if starting:
        return Condition("Unknown", Reason.PODS_STARTING, _told(_causes(starting)))
    if not pods:
        message = f"No pod has the label {names.POOL_LABEL}={pool.metadata.name}. Add it to your engines' pod template."
        return Condition("Unknown", Reason.NO_PODS, message)
    return Condition("True", Reason.ALL_PODS_SHARING, "Every labelled pod takes part.")


def _named(pods: list[str]) -> str:
    more = f" and {len(pods) - _MAX_NAMES} more" if len(pods) > _MAX_NAMES else ""
    return f"{'Pods' if len(pods) > 1 else 'Pod'} {', '.join(sorted(pods)[:_MAX_NAMES])}{more}"
