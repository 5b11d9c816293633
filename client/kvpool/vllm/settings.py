"""What a user can set: keys of the connector's `kv_connector_extra_config`, or else `KVPOOL_*` variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvpool.engine.scheduler import checkpoints
from kvpool.engine.scheduler.view import CacheView
from kvpool.engine.stand_down import Unsupported, logger
from kvpool.protocol import notices
from kvpool.protocol.socket_path import check_socket_path

ROLES = ("prefill", "decode", "mixed")
FROM_PLUGIN = "_plugin"  # the key under which the plugin leaves what it saw before the weights were loaded

_KEYS = ("socket", "role", "salt", "decode_checkpoints")


@dataclass(frozen=True)
class ConnectorSettings:
    socket: str
    role: str
    salt: str
    decode_checkpoints: int
    by_hand: bool  # what cannot work is then an error, where the plugin would stand down
    checkpoints_by_hand: bool  # and not by the pool's variable, which must never stop an engine

    @classmethod
    def read(cls, extra: Mapping[str, Any], *, default_role: str = "mixed") -> "ConnectorSettings":
        if unknown := sorted(extra.keys() - {*_KEYS, FROM_PLUGIN}):
            raise Unsupported(f"KVPoolConnector has no setting {unknown[0]!r}. It has {', '.join(_KEYS)}.")
        socket, role, salt, keep = (str(extra.get(key, os.environ.get(f"KVPOOL_{key.upper()}", ""))) for key in _KEYS)
        role, keep = role.strip() or default_role, keep.strip() or "0"
        if not socket:
            raise Unsupported("KVPoolConnector needs the sidecar's socket. Set KVPOOL_SOCKET.")
        check_socket_path(socket)
        if role not in ROLES:
            raise Unsupported(f"The role is {role!r}. Set KVPOOL_ROLE to one of {', '.join(ROLES)}.")
        if not keep.isdecimal():
            raise Unsupported(f"{keep!r} is not a number of checkpoints. Set KVPOOL_DECODE_CHECKPOINTS to 0 or more.")
        return cls(socket, role, salt, int(keep), FROM_PLUGIN not in extra, "decode_checkpoints" in extra)

    @property
    def loads(self) -> bool:
        return self.role != "decode"


def checkpoints_to_keep(settings: ConnectorSettings, cache: CacheView, ranks: range = notices.NO_RANKS) -> int:
    """Return the number of decode checkpoints that was set or, if this engine can keep none, say why and return 0."""
    notices.clear_notice(settings.socket, notices.CHECKPOINTS_OFF)
    reason = checkpoints.obstacle(cache) if settings.decode_checkpoints else None
    if reason is None:
        return settings.decode_checkpoints
    if settings.checkpoints_by_hand:
        raise Unsupported(reason)
    logger.warning("kvpool: decode checkpoints are off. %s", reason)
    notices.leave_notice(settings.socket, notices.CHECKPOINTS_OFF, reason, ranks)
    return 0
