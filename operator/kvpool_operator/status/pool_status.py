"""Lay out a pool's `status`. No I/O and no clock.

The same facts give an equal status at any time, so the reconciler writes only what differs from the stored one.
"""

from collections import deque

from kvpool_common.api.status import Disk, MemberStatus
from kvpool_operator.kube.models import Json, KVPool, Pod, timestamp
from kvpool_operator.status.conditions import Condition
from kvpool_operator.status.metaserver_client import MetaserverStatus

WINDOW_SECONDS = 300
FIGURES = ("blocks", "disk", "hitRate", "redundancy", "sizing")  # the fields that change with the traffic


class HitRate:
    """The hit rate of the last five minutes, from counters that start again whenever a daemon does."""

    def __init__(self, inherited: float | None = None) -> None:
        """`inherited` is what an earlier operator wrote. It stands until there is a new rate, or it is too old."""
        self._inherited = inherited
        self._inherited_until: float | None = None
        self._counters: dict[str, tuple[int, int]] = {}
        self._gains: deque[tuple[float, int, int]] = deque()

    def observe(self, pods: list[Pod], members: list[MemberStatus], now: float) -> float | None:
        created = {pod.metadata.name: pod.metadata.created for pod in pods}
        # Kept while the pod lives, since its sidecar is out of sight whenever the metaserver restarts.
        self._counters = {name: counters for name, counters in self._counters.items() if name in created}
        hits = misses = 0
        for member in members:
            if member.name not in created:
                continue
            current = member.stats.local_hits + member.stats.peer_hits, member.stats.misses
            # At first sight of an old pod, there is no telling when its counts arose.
            before = self._counters.get(member.name, (0, 0) if now - created[member.name] < WINDOW_SECONDS else current)
            if current[0] < before[0] or current[1] < before[1]:
                before = 0, 0
            hits, misses = hits + current[0] - before[0], misses + current[1] - before[1]
            self._counters[member.name] = current
        self._gains.append((now, hits, hits + misses))
        while self._gains[0][0] <= now - WINDOW_SECONDS:
            self._gains.popleft()
        asked = sum(asked for _, _, asked in self._gains)
        self._inherited_until = self._inherited_until or now + WINDOW_SECONDS
        if asked:
            return round(sum(hits for _, hits, _ in self._gains) / asked, 2)
        return self._inherited if now < self._inherited_until else None


def status_of(
    pool: KVPool,
    conditions: dict[str, Condition],
    metaserver: MetaserverStatus | None,
    hit_rate: float | None,
    now: float,
) -> Json:
    """Equal to the pool's present status unless something has changed. What is not known is left out."""
    status: Json = {
        "observedGeneration": pool.metadata.generation,
        "conditions": [_condition_json(pool, kind, condition, now) for kind, condition in conditions.items()],
    }
    if metaserver:
        status["members"] = len(metaserver.members)
        status["blocks"] = {
            "retained": sum(member.classes.retained.blocks for member in metaserver.members),
            "reclaimable": sum(member.classes.reclaimable.blocks for member in metaserver.members),
        }
        if disks := [member.disk for member in metaserver.members if member.disk.size]:
            status["disk"] = _disk_json(disks)
        status["redundancy"] = round(metaserver.redundancy, 2)
        if metaserver.sizing:
            status["sizing"] = metaserver.sizing
    if hit_rate is not None:
        status["hitRate"] = hit_rate
    return status


def _disk_json(disks: list[Disk]) -> Json:
    """The rates are the busiest pod's: `writeRate` and a drive's wear both go by the pod, and a mean would hide it."""
    return {
        "blocks": sum(disk.blocks for disk in disks),
        "bytes": sum(disk.bytes for disk in disks),
        "capacityBlocks": sum(disk.capacity_blocks for disk in disks),
        "writeRate": round(max(disk.recent_write_rate for disk in disks)),
        "driveWritesPerDay": round(max(disk.drive_writes_per_day for disk in disks), 2),
    }


def _condition_json(pool: KVPool, kind: str, condition: Condition, now: float) -> Json:
    before = pool.condition(kind)
    changed = before["lastTransitionTime"] if before.get("status") == condition.status else timestamp(now)
    return {
        "type": kind,
        "status": condition.status,
        "reason": condition.reason.value,
        "message": condition.message,
        "observedGeneration": pool.metadata.generation,
        "lastTransitionTime": changed,
    }
