"""Warn that a metaserver will outgrow its memory limit. No I/O.

The estimate goes by what the members can hold, so it is known when they join, before their pools have filled. The
operator does not raise the limit itself: that restarts the metaserver, and a quota or a small node may refuse it.
"""

import math

from kvpool_common.api.limits import MAX_MEMBERS
from kvpool_common.api.status import MemberStatus
from kvpool_operator.kube.models import KVPool, NamespaceRules, amount
from kvpool_operator.resources.metaserver import metaserver_resources
from kvpool_operator.status.conditions import Condition, Reason

# The benchmark's rows `metaserver-recovery` hold these against a real metaserver.
_BASE_BYTES = 192 << 20  # of which a third is for working out the sizing curve
_MEMBER_BYTES = 384 << 10
_BLOCK_BYTES = 44  # and one bit for each member's number, in words of 8 bytes

_HEADROOM = 1.25  # in the limit that is advised, so that a few more pods do not bring the warning back


def bytes_needed(*, members: int, blocks: int) -> int:
    """At the most, which is when no two members hold the same block."""
    numbers = min(2 * members, MAX_MEMBERS)  # one that joins again has two for a moment
    return _BASE_BYTES + members * _MEMBER_BYTES + blocks * (_BLOCK_BYTES + 8 * math.ceil(numbers / 64))


def memory_warning(pool: KVPool, rules: NamespaceRules, members: list[MemberStatus]) -> Condition | None:
    limit = metaserver_resources(pool, rules)["limits"]["memory"]
    blocks = sum(member.capacity_blocks + member.disk.capacity_blocks for member in members)
    needed = bytes_needed(members=len(members), blocks=blocks)
    if needed <= amount(limit):
        return None
    message = (
        f"The metaserver serves, but may outgrow its memory limit of {limit} as the pods' pools fill. "
        f"Set spec.metaserver.resources.limits.memory to {math.ceil(_HEADROOM * needed / 2**30)}Gi."
    )
    if rules.limit_ranges:
        message += " The namespace's LimitRange must allow that much."
    return Condition("True", Reason.METASERVER_MEMORY_LOW, message)
