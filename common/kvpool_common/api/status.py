"""What the daemons say of themselves on their admin APIs. A sidecar's status also goes to the metaserver.

Counts only, never keys or bytes. The reader may be of another release, so it skips fields that it does not know, and a
field that is added needs a default.
"""

from enum import StrEnum

from pydantic import TypeAdapter, ValidationInfo, field_validator

from kvpool_common.api.defaults import DEFAULT_POLICY
from kvpool_common.api.durations import Durations
from kvpool_common.api.hand_over import HandOver
from kvpool_common.api.model import Model
from kvpool_common.api.roles import Role

_ANY_ROLE = "any role"  # a validation context


class Unwritten(StrEnum):
    """Why a block that was due was not written to the disk."""

    WRITE_RATE = "write_rate"
    TOO_SLOW = "too_slow"  # memory dropped it first
    FAILED = "failed"


class ClassCounts(Model):
    blocks: int = 0
    bytes: int = 0
    evicted: int = 0


class Classes(Model):
    retained: ClassCounts = ClassCounts()
    reclaimable: ClassCounts = ClassCounts()


class Disk(Model):
    """All zeros for a sidecar that has none. Rates are in bytes a second."""

    blocks: int = 0
    bytes: int = 0
    capacity_blocks: int = 0  # 0 until an engine has attached
    size: int = 0  # in bytes, as it was set
    write_rate: float = 0.0  # as it was set
    recent_write_rate: float = 0.0  # over the last five minutes
    drive_writes_per_day: float = 0.0  # at that rate, for a drive of `size`
    held_back: bool = False  # in those minutes, `write_rate` has kept blocks from being written


class Occupancy(Model):
    policy: str = DEFAULT_POLICY
    block_bytes: int = 0
    capacity_blocks: int = 0
    free_blocks: int = 0
    classes: Classes = Classes()
    disk: Disk = Disk()


class Stats(Model):
    """Since the daemon started, except `leased`. In blocks, except `lookups` and those whose names say otherwise."""

    local_hits: int = 0
    peer_hits: int = 0
    misses: int = 0
    saved: int = 0
    dropped_saves: int = 0
    leased: int = 0
    fetched_bytes: int = 0
    lookups: int = 0
    checkpoints_admitted: int = 0
    checkpoints_withdrawn: int = 0
    checkpoint_hits: int = 0
    handed_over: int = 0
    taken_over: int = 0
    skipped_fetches: int = 0
    disk_hits: int = 0  # those of the local and peer hits that came from this pod's disk or from a peer's
    disk_written: int = 0
    disk_unwritten: dict[str, int] = {}  # by the value of their `Unwritten`
    disk_damaged: int = 0
    loaded_tokens: int = 0
    load_times: Durations = Durations()
    fetch_times: Durations = Durations()
    bypassed_requests: dict[str, int] = {}  # in requests, by cause


class MemberStatus(Occupancy):
    name: str = ""
    address: str = ""
    role: Role = Role.MIXED
    fingerprint: str = ""
    fingerprint_parts: dict[str, str] = {}
    engines: int = 0
    transport: str = "none"
    stats: Stats = Stats()
    unreachable_peers: list[str] = []
    notices: dict[str, str] = {}
    hand_over: HandOver | None = None  # once it is leaving

    @field_validator("role", mode="before")
    @classmethod
    def _replace_unknown_role(cls, role: object, info: ValidationInfo) -> object:
        if info.context == _ANY_ROLE and role not in list(Role):
            return Role.MIXED
        return role


class Redundancy(Model):
    policy: str
    blocks: int
    owner_records: int
    average: float
    by_owners: dict[str, int]


_MEMBERS = TypeAdapter(list[MemberStatus])


def parse_members(body: bytes) -> list[MemberStatus]:
    """Read a metaserver's `/v1/members`. A role that only another release knows is read as mixed."""
    return _MEMBERS.validate_json(body, context=_ANY_ROLE)
