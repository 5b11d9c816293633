"""Name the LoRA adapters that one rank holds, by their files as they were when it loaded them.

The files alone prove nothing: the engine keeps an adapter whose files were replaced, and reads them again with no call
from anyone once it has dropped it. So they are digested before each load, and looked at again after it. A digest is
kept while the files' status stays the same, so loading an adapter again costs a few `stat` calls.

Blocks from the pool must not meet other content in the rest of their request. The engine may drop and reload an adapter
at any step, so `will_compute_with` asks of each load from the pool that a reload would give the same content.

Invariant: the content that is reported for a load is that of the bytes that the engine read.
"""

import itertools
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvpool.engine.digests import digest, digest_file
from kvpool.engine.lora_content import Content, ExpectedLora, LoraLoad
from kvpool.protocol.bypass import Bypass

_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_CHECK_SECONDS = 1.0  # the adapters' volume may hang, and loads for other requests wait behind this one
# Two writes within one tick of the file system's clock can leave a file the same status.
_TICK_NS = 20_000_000
_WHOLE_SECONDS_TICK_NS = 2_000_000_000


class _Status(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    links: tuple[tuple[int, int], ...]  # inode and time of each symbolic link in its path, which may be switched back

    def is_settled(self, now_ns: int) -> bool:
        return now_ns - self.changed_ns > (_TICK_NS if self.changed_ns % 10**9 else _WHOLE_SECONDS_TICK_NS)


class FolderState(NamedTuple):
    folder: Path
    statuses: dict[str, _Status]
    digest: str


class _Held(NamedTuple):
    path: str
    content: Content
    files: FolderState
    # None for a local folder. On a hub, a reload may find a later commit and nothing here would show it.
    is_still_in_memory: Callable[[], bool] | None


class RankLoras:
    """The rank's own thread notes loads and takes the reports. One other thread calls `will_compute_with`."""

    def __init__(self, rank: int, *, clock_ns: Callable[[], int] = time.time_ns) -> None:
        self._rank, self._clock_ns = rank, clock_ns
        self._settled: dict[Path, FolderState] = {}
        self._checker = ThreadPoolExecutor(1, "kvpool-lora")
        self._check: Future[bool] | None = None  # the latest
        self._lock = threading.Lock()
        self._serials = itertools.count()
        self._held: dict[int, _Held] = {}
        self._reports: list[LoraLoad] = []

    def look_at(self, folder: Path) -> FolderState | None:
        """Call this before the engine reads the folder. Return None if it cannot be read, or is being written."""
        try:
            now_ns, statuses = self._clock_ns(), _statuses(folder)
            if (known := self._settled.get(folder)) and known.statuses == statuses:
                return known
            state = FolderState(folder, statuses, digest({name: digest_file(folder / name) for name in statuses}))
            if not statuses or _statuses(folder) != statuses:
                return None
        except OSError:
            return None
        if all(status.is_settled(now_ns) for status in statuses.values()):
            self._settled[folder] = state
        return state

    def note_load(
        self,
        number: int,
        path: str,
        before: FolderState | None,
        *,
        settings: object,
        is_still_in_memory: Callable[[], bool] | None = None,
    ) -> None:
        """`before` is None if the adapter did not come from files. Give the last argument if it came from a hub."""
        held = None
        if before and self.look_at(before.folder) == before:
            held = _Held(path, digest([before.digest, settings]), before, is_still_in_memory)
        with self._lock:
            if held:
                self._held[number] = held
            else:
                self._held.pop(number, None)
            self._report(number, path, held.content if held else Bypass.LORA_UNIDENTIFIED)

    def will_compute_with(self, expected: ExpectedLora) -> bool:
        held = self._held.get(expected.number)
        if held is None or held.content != expected.content:
            return False
        if held.is_still_in_memory:
            return held.is_still_in_memory()
        if self._check and not self._check.done():  # or each of the adapters' loads would hold up the others again
            return False
        self._check = self._checker.submit(self._has_same_files, expected.number, held)
        try:
            return self._check.result(_CHECK_SECONDS)
        except TimeoutError:
            return False

    def take_reports(self) -> tuple[LoraLoad, ...]:
        with self._lock:
            reports, self._reports = self._reports, []
        return tuple(reports)

    def _has_same_files(self, number: int, held: _Held) -> bool:
        """If not, tell the scheduler, or it would go on ordering loads that fail."""
        now = self.look_at(held.files.folder)
        if now and now.digest == held.files.digest:
            return True
        with self._lock:
            if self._held.get(number) is held:
                del self._held[number]
                self._report(number, held.path, Bypass.LORA_CHANGED)
        return False

    def _report(self, number: int, path: str, content: Content | Bypass) -> None:
        self._reports.append(LoraLoad(self._rank, next(self._serials), number, path, content))


def _statuses(folder: Path) -> dict[str, _Status]:
    found = {}
    for name in _FILES:
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            links = _links_to(folder / name)
            found[name] = _Status(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, links)
    return found


def _links_to(file: Path) -> tuple[tuple[int, int], ...]:
    steps = map(Path.lstat, (file, *file.parents))
    return tuple((step.st_ino, step.st_ctime_ns) for step in steps if stat.S_ISLNK(step.st_mode))
