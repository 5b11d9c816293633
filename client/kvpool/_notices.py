"""What an engine has to tell the people who run it, left in files beside the socket.

Files, since the plugin may stand down before the sidecar is up, in an image that lacks what the client needs.
Standard library only, for any Python that vLLM has run on.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

STOOD_DOWN = "stoodDown"
CHECKPOINTS_OFF = "checkpointsOff"

_MAX_CHARACTERS = 400


def leave_notice(socket_path: str, kind: str, text: str) -> None:
    with suppress(OSError):
        path = _path(socket_path, kind)
        path.write_text(text[:_MAX_CHARACTERS], encoding="utf-8", errors="replace")
        path.chmod(0o644)


def clear_notice(socket_path: str, kind: str) -> None:
    with suppress(OSError):
        _path(socket_path, kind).unlink()


def read_notices(socket_path: str) -> dict[str, str]:
    notices = {}
    for kind in (STOOD_DOWN, CHECKPOINTS_OFF):
        with suppress(OSError), _path(socket_path, kind).open(encoding="utf-8", errors="replace") as file:
            notices[kind] = file.read(_MAX_CHARACTERS)
    return notices


def _path(socket_path: str, kind: str) -> Path:
    return Path(f"{socket_path}.{kind}")
