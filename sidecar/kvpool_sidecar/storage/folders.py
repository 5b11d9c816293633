"""Create folders that are closed to other users from their first moment, whatever the umask."""

import os
from pathlib import Path

_PRIVATE = 0o700
_PASSABLE = 0o710


def make_folder(folder: Path, *, mode: int = _PRIVATE, group: int | None = None) -> None:
    """Create `folder` and its missing parents, which `group` may only pass through. Leave existing ones alone."""
    if folder.is_dir():
        return
    make_folder(folder.parent, mode=_PRIVATE if group is None else _PASSABLE, group=group)
    try:
        folder.mkdir(_PRIVATE)
    except FileExistsError:
        if folder.is_dir():  # another sidecar has just made a parent that the two share
            return
        raise
    try:
        if group is not None:
            os.chown(folder, -1, group)
    except OSError:
        folder.rmdir()  # or the next start would take it for the user's own
        raise
    folder.chmod(mode)
