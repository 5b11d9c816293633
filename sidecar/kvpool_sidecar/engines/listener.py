"""Create the Unix socket that engines attach to.

Whoever can connect is handed the pool's file. So by default the socket is for the sidecar's own user, and
`--socket-group` adds a group. With `--open-socket` its folder alone decides, as in a pod, where only engines mount it.
"""

import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from kvpool_common.errors import StartupError
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.storage.folders import make_folder

_BACKLOG = 256
# Engines create files beside the socket. The sticky bit keeps them from replacing the socket or the pool's file.
_GROUP_FOLDER = 0o1770


def prepare_socket_folder(settings: Settings) -> None:
    """Call this before the pool's folder is made, which may be the same one or lie above it."""
    folder, group = Path(settings.socket).absolute().parent, settings.socket_group
    try:
        if settings.open_socket:
            folder.mkdir(parents=True, exist_ok=True)
            return
        make_folder(folder, mode=0o700 if group is None else _GROUP_FOLDER, group=group)
        _require_safe_from_others(folder)
        if group is not None:
            _require_usable_by(group, folder.resolve())
    except OSError as error:
        raise _cannot_listen(settings.socket, error) from error


def listen_for_engines(settings: Settings) -> socket.socket:
    listener, path = socket.socket(socket.AF_UNIX), settings.socket
    try:
        _remove_dead_socket(path)
        os.fchmod(listener.fileno(), 0o600)  # Linux gives the file that `bind` creates this mode, less the umask
        listener.bind(path)
        if settings.socket_group is None:
            os.chmod(path, 0o666 if settings.open_socket else 0o600)
        else:
            os.chown(path, -1, settings.socket_group, follow_symlinks=False)
            os.chmod(path, 0o660)
    except OSError as error:
        raise _cannot_listen(path, error) from error
    listener.listen(_BACKLOG)
    return listener


def _require_safe_from_others(folder: Path) -> None:
    """Whoever can replace the socket can pose as the sidecar, and so read and forge what engines save and load."""
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()):
        raise StartupError(
            f"{folder} belongs to user {status.st_uid}, who could replace the socket. Put --socket in a folder of "
            f"the sidecar's own user ({os.geteuid()}), and let other users' engines in with --socket-group."
        )
    if status.st_mode & stat.S_IWOTH and not status.st_mode & stat.S_ISVTX:
        raise StartupError(
            f"Any user can write to {folder}, and so replace the socket. Run `chmod o-w {folder}`, or choose "
            "another --socket. If only engines can reach that folder, add --open-socket."
        )


def _require_usable_by(group: int, folder: Path) -> None:
    """A folder that was there already is not kvpool's to open."""
    for each in (folder, *folder.parents):
        status = each.stat()
        rights = status.st_mode >> 3 if status.st_gid == group else status.st_mode
        needed, change = (os.W_OK | os.X_OK, "g+rwx,+t") if each == folder else (os.X_OK, "g+x")
        if rights & needed != needed:
            raise StartupError(
                f"{each} is closed to group {group}, whose engines must create files beside the socket. "
                f"Run `chgrp {group} {each} && chmod {change} {each}`, or put --socket in a new folder."
            )


def _cannot_listen(path: str, error: OSError) -> StartupError:
    return StartupError(f"Cannot listen on {path}: {error.strerror or error}. Choose another --socket.")


def _remove_dead_socket(path: str) -> None:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            probe.setblocking(False)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)
