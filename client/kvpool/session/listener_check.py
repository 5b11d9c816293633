"""Check who listens on the socket. While a sidecar is down, another user may be able to take its path."""

import os
import socket
import struct

_VARIABLE = "KVPOOL_SIDECAR_USER"
_ANYONE = "any"  # as in a pod, where only the sidecar and its engines mount the socket's folder
_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid


def check_listener(connection: socket.socket) -> None:
    """Raises PermissionError unless it is this user, root, or the one that the environment names."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user not in (os.geteuid(), 0) and os.environ.get(_VARIABLE, "").strip() not in (str(user), _ANYONE):
        raise PermissionError(f"user {user} listens there. If that is the sidecar's user, set {_VARIABLE}={user}.")
