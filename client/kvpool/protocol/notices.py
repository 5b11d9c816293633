"""What an engine has to tell the people who run it, left in files beside the socket.

Files, since the plugin may stand down before the sidecar is up, in an image that lacks what the client needs. A pod
may have many engines, so each process leaves files of its own, SOCKET.KIND.RANKS.RANDOM, and holds a lock on them.
A notice is shown to callers without the token, and others may be able to create files in the folder. So its text
has no credentials, and a link or a pipe in its place is not read.
Standard library only, for any Python that vLLM has run on.

Invariant: a notice is shown until the process that left it ends or takes it back, whatever other engines do.
"""

from __future__ import annotations

import fcntl
import os
import re
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TextIO

from kvpool.protocol.plain_files import open_plain_file
from kvpool.protocol.redaction import redacted

if TYPE_CHECKING:
    from collections.abc import Iterator

STOOD_DOWN = "stoodDown"
CHECKPOINTS_OFF = "checkpointsOff"
NO_RANKS = range(0)  # for an engine that is not data parallel, or a process that does not know its ranks

_MAX_CHARACTERS = 400
_MAX_TEXTS = 3  # of one kind
_NAME = re.compile(rf"\.({STOOD_DOWN}|{CHECKPOINTS_OFF})\.(\d{{1,4}})-(\d{{1,4}})\.[0-9a-f]{{32}}")

_left: dict[tuple[int, str, str], tuple[str, TextIO]] = {}  # by process, since a fork inherits this, socket and kind


class _NoticeFile(NamedTuple):
    path: str
    kind: str
    ranks: range


def leave_notice(socket_path: str, kind: str, text: str, ranks: range = NO_RANKS) -> None:
    """Replace this process's notice of that kind. `ranks` are the data parallel ranks that it is about."""
    clear_notice(socket_path, kind)
    path = f"{socket_path}.{kind}.{ranks.start}-{ranks.stop}.{uuid.uuid4().hex}"
    draft = f"{path}.draft"  # until it is locked, another process would remove it as an ended one's
    with suppress(OSError):
        file = open(draft, "x", encoding="utf-8", errors="replace")  # noqa: SIM115 (its lock must last)
        _left[os.getpid(), socket_path, kind] = path, file
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.fchmod(file.fileno(), 0o644)
        file.write(redacted(text)[:_MAX_CHARACTERS])
        file.flush()
        os.rename(draft, path)


def clear_notice(socket_path: str, kind: str) -> None:
    """Take back this process's notice of that kind, and remove the files of processes that have ended."""
    own = _left.pop((os.getpid(), socket_path, kind), None)
    if own:
        with suppress(OSError), own[1]:
            os.unlink(own[0])
    for each in _files(socket_path):
        with suppress(OSError):
            if _text_if_held(each.path) is None:
                os.unlink(each.path)


def read_notices(socket_path: str) -> dict[str, str]:
    """Return one text for each kind. What several engines say is said once, after their ranks."""
    found: dict[str, dict[str, set[int]]] = {}
    for each in sorted(_files(socket_path), key=lambda each: (each.ranks.start, each.path)):
        with suppress(OSError):
            text = _text_if_held(each.path)
            if text is not None:
                found.setdefault(each.kind, {}).setdefault(text, set()).update(each.ranks)
    return {
        kind: " ".join(_rank_names(sorted(ranks)) + text for text, ranks in list(texts.items())[:_MAX_TEXTS])
        for kind, texts in found.items()
    }


def _files(socket_path: str) -> Iterator[_NoticeFile]:
    folder, socket_name = os.path.split(os.path.abspath(socket_path))
    with suppress(OSError):
        for name in os.listdir(folder):
            parts = name.startswith(socket_name) and _NAME.fullmatch(name, len(socket_name))
            if parts:
                yield _NoticeFile(os.path.join(folder, name), parts[1], range(int(parts[2]), int(parts[3])))


def _text_if_held(path: str) -> str | None:
    with open(path, encoding="utf-8", errors="replace", opener=open_plain_file) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read(_MAX_CHARACTERS)
        return None


def _rank_names(ranks: list[int]) -> str:
    if not ranks:
        return ""
    if len(ranks) == 1:
        return f"Data parallel rank {ranks[0]}: "
    if len(ranks) == ranks[-1] - ranks[0] + 1:
        return f"Data parallel ranks {ranks[0]} to {ranks[-1]}: "
    return f"Data parallel ranks {', '.join(map(str, ranks))}: "
