"""The sidecar's settings, as the command hands them to the supervisor and the supervisor to the daemon."""

import dataclasses
import json
from typing import NamedTuple

from kvpool_common.address import Address
from kvpool_common.api.roles import Role


class DiskSettings(NamedTuple):
    folder: str
    size: int
    write_rate: float  # in bytes a second
    ephemeral: bool  # the folder ends with the pod


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int
    pool_dir: str
    socket: str
    socket_group: int | None  # whose members may attach, beside the sidecar's own user
    open_socket: bool  # anyone who reaches the socket may attach
    listen: Address
    admin: Address
    advertised: Address
    metaservers: list[str]
    name: str
    role: Role | None  # None follows the engine
    token_file: str | None
    open_nixl: bool  # no gate in front of NIXL's ports
    keep_trying: bool
    hand_over_seconds: float  # 0 is off
    leave_file: str | None  # the hand-over begins when this appears
    disk: DiskSettings | None = None
    memory_file: int | None = None  # the supervisor's descriptor, if the pool is not in pool_dir

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        fields = json.loads(text)
        fields |= {name: Address(*fields[name]) for name in ("listen", "admin", "advertised")}
        fields["disk"] = fields["disk"] and DiskSettings(*fields["disk"])
        return cls(**fields | {"role": fields["role"] and Role(fields["role"])})
