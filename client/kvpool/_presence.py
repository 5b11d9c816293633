"""Proof that a process which may write to the pool is still alive.

Each such process holds a lock on a file of its own beside the socket. The kernel drops the lock when the process
dies, and at no other time: a frozen process keeps it. A closed connection proves nothing, since ranks outlive their
scheduler and a NIXL agent can outlive its daemon.
"""

import fcntl
import os
import uuid
from contextlib import suppress

_MAX_SOCKET_PATH = 107


def check_socket_path(path: str) -> None:
    if not 0 < len(os.fsencode(path)) <= _MAX_SOCKET_PATH or "\0" in path:
        raise ValueError(f"A socket's path has 1 to {_MAX_SOCKET_PATH} bytes, unlike {path!r}. Choose another.")


class Presence:
    def __init__(self, socket_path: str, writer: str) -> None:
        """`writer` has no dot in it, and is the same for all the processes of one engine."""
        self._path = f"{os.path.realpath(socket_path)}.{writer}.{uuid.uuid4().hex}.lock"
        self._pid = os.getpid()
        # Locked before it gets its name, or the sidecar could take it for a dead process's and remove it.
        unnamed = self._path + ".new"
        self._fd = os.open(unnamed, os.O_CREAT | os.O_EXCL | os.O_RDWR)
        os.fchmod(self._fd, 0o644)
        fcntl.flock(self._fd, fcntl.LOCK_EX)
        os.rename(unnamed, self._path)

    def stands(self) -> bool:
        return os.path.exists(self._path)

    def close(self) -> None:
        if os.getpid() == self._pid:  # in a forked child, the file still stands for the parent
            with suppress(OSError):
                os.unlink(self._path)
        os.close(self._fd)


def living_writers(socket_path: str) -> set[str]:
    """Return the writers that have a living process, and remove the files of dead ones.

    Raises OSError if the folder cannot be listed, which is no proof of anyone's death.
    """
    folder, socket_name = os.path.split(os.path.realpath(socket_path))
    living = set()
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        match name.rsplit(".", 3):
            case [beside, writer, _, "lock"] if beside == socket_name and _is_held(os.path.join(folder, name)):
                living.add(writer)
    return living


def _is_held(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # held, or unreadable, which is no proof of death either
        return True
    with suppress(OSError):
        os.unlink(path)
    return False
