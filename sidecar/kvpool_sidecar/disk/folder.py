"""The folder of one pool on a volume. Any number of its pods may use it at once.

LABEL.RANDOM.blocks is a segment, and an *orphan* while no pod has it locked. LABEL.TIME.reset is empty, and says when a
pod of that label was last reset: a name cannot be torn, and needs no room on a full disk. The methods raise OSError.
"""

import errno
import fcntl
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpool.protocol.layout import PAGE_BYTES
from kvpool_sidecar.disk.format import Geometry, Seal, Secret, State
from kvpool_sidecar.disk.segment import LockedFile, Segment, aligned
from kvpool_sidecar.storage.folders import make_folder

ANY_LABEL = "any"  # of a reset that came before the pod knew its fingerprint

_SEGMENT = re.compile(r"([0-9a-f]{16})\.[0-9a-f]{16}\.blocks")
_RESET = re.compile(rf"([0-9a-f]{{16}}|{ANY_LABEL})\.([0-9]{{1,19}})\.reset")
_TURN = "turn"
_TURN_TRIES, _TURN_PAUSE_SECONDS = 50, 0.02


def label_of(file: LockedFile) -> str:
    return file.path.name.partition(".")[0]


class Folder:
    def __init__(self, parent: Path, token: str) -> None:
        self.token, self.secret = token, Secret(token)
        self.path = parent / self.secret.folder_name

    def make(self) -> None:
        """Also shows whether it can be written, without writing."""
        make_folder(self.path)
        status = self.path.lstat()
        if not self.token and (status.st_uid != os.geteuid() or status.st_mode & 0o002):
            raise PermissionError(errno.EACCES, f"With no token, {self.path} must be this user's alone")
        os.close(self._open_turn())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """To look at an orphan is to lock it, which hides it from others. So pods take turns, unless one is frozen."""
        fd = self._open_turn()
        try:
            for _ in range(_TURN_TRIES):
                with suppress(BlockingIOError):
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_TURN_PAUSE_SECONDS)
            yield
        finally:
            os.close(fd)

    def orphans(
        self, wanted: Callable[[str], bool], *, besides: set[str], on_error: Callable[[OSError], None]
    ) -> Iterator[LockedFile]:
        """Lock and yield those whose labels are wanted. One that cannot be opened does not hide the others."""
        for name in set(os.listdir(self.path)) - besides:
            if (parts := _SEGMENT.fullmatch(name)) and wanted(parts[1]):
                try:
                    yield LockedFile(self.path / name)
                except (BlockingIOError, FileNotFoundError, IsADirectoryError):
                    continue
                except OSError as error:
                    on_error(error)

    def open(self, file: LockedFile) -> Segment:
        """Raises Damaged."""
        page = aligned(PAGE_BYTES)
        return Segment(file, *Seal.from_header(self.secret, label_of(file), page[: file.read(0, page)].tobytes()))

    def create(self, label: str, geometry: Geometry, state: State) -> Segment:
        with self.turn():
            file = LockedFile(self.path / f"{label}.{secrets.token_hex(8)}.blocks", create=True)
        segment = Segment(file, Seal(self.secret, label, geometry), state)
        try:
            file.allocate(geometry.file_bytes)
            segment.write_state(state)
        except OSError:
            file.remove()
            raise
        return segment

    def last_reset(self, labels: list[str]) -> int:
        return max((at for label, at in self._resets() if label in labels or label == ANY_LABEL), default=0)

    def note_reset(self, label: str, at: int) -> None:
        times = [each for its_label, each in self._resets() if its_label == label]
        if at > max(times, default=0):
            (self.path / f"{label}.{at}.reset").touch(0o600)
            self._sync()
            for earlier in times:
                (self.path / f"{label}.{earlier}.reset").unlink(missing_ok=True)

    def _open_turn(self) -> int:
        return os.open(self.path / _TURN, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def _sync(self) -> None:
        fd = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def _resets(self) -> list[tuple[str, int]]:
        return [(parts[1], int(parts[2])) for parts in map(_RESET.fullmatch, os.listdir(self.path)) if parts]
