"""Say that a pool's pods are moving from one release of vLLM to another. No I/O and no clock.

That is no fault, though the releases share no blocks. The one whose first pod came last is the target, so a rollback
is not taken for an upgrade.
"""

from typing import NamedTuple

from kvpool_common.api.status import MemberStatus
from kvpool_common.api.upgrades import vllm_release, vllm_releases
from kvpool_operator.kube.models import Pod

_MAX_RELEASES = 3


class VllmUpgrade(NamedTuple):
    summary: str  # names no pod, so that it stays the same throughout
    pods_to_go: list[str]


def vllm_upgrade(pods: list[Pod], members: list[MemberStatus]) -> VllmUpgrade | None:
    created = {pod.metadata.name: pod.metadata.created for pod in pods}
    attached = [member for member in members if member.engines and member.name in created]
    releases = vllm_releases(attached)
    if len(releases) < 2:
        return None
    runs = {member.name: vllm_release(member) for member in attached}
    *earlier, target = sorted(releases, key=lambda each: min(created[pod] for pod in runs if runs[pod] == each))
    change = "upgraded" if target == releases[-1] else "rolled back"
    return VllmUpgrade(
        f"vLLM is being {change} from {' and '.join(earlier[:_MAX_RELEASES])} to {target}. "
        "Until that is done, each pod shares with those of its own release.",
        [pod for pod, release in runs.items() if release in earlier],
    )
