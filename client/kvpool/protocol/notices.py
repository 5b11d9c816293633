"""What an engine has to tell the people who run it, left in files beside the socket.

Files, since the plugin may stand down before the sidecar is up, in an image that lacks what the client needs.
A notice is shown to callers without the token, and others may be able to create files in the folder. So its text
has no credentials, and a link or a pipe in its place is neither read nor written.
Standard library only, for any Python that vLLM has run on.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from kvpool.protocol.redaction import redacted

STOOD_DOWN = "stoodDown"
CHECKPOINTS_OFF = "checkpointsOff"

_MAX_CHARACTERS = 400


def leave_notice(socket_path: str, kind: str, text: str) -> None:
    path = _path(socket_path, kind)
    with suppress(OSError), open(path, "a", encoding="utf-8", errors="replace", opener=_open_plain_file) as file:
        file.truncate(0)
        file.write(redacted(text)[:_MAX_CHARACTERS])
        os.fchmod(file.fileno(), 0o644)


def clear_notice(socket_path: str, kind: str) -> None:
    with suppress(OSError):
        _path(socket_path, kind).unlink()


def read_notices(socket_path: str) -> dict[str, str]:
    notices = {}
    for kind in (STOOD_DOWN, CHECKPOINTS_OFF):
        path = _path(socket_path, kind)
        with suppress(OSError), open(path, encoding="utf-8", errors="replace", opener=_open_plain_file) as file:
            notices[kind] = file.read(_MAX_CHARACTERS)
    return notices


def _open_plain_file(path: str, flags: int) -> int:
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(fd)
        raise OSError(f"{path} is a link, or no plain file.")
    return fd


def _path(socket_path: str, kind: str) -> Path:
    return Path(f"{socket_path}.{kind}")
