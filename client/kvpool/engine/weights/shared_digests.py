"""Read a model's files once for all the engines of a pod. Eight data parallel ranks would each read all of them.

The first engine locks a record beside the socket, reads the files, and writes their digests there. The others wait for
that, on the thread that identifies them, so they serve meanwhile. The record is named after each file's device, inode,
size and times, so a change leads to another record.

The writer keeps its lock for as long as it lives, and whoever gets the lock reads the files. So if the writer dies, a
waiting engine takes over, and a pod whose engines have all restarted trusts nothing from before.

An engine reads the files itself if the writer gives no sign of life, if the record cannot be used, or if a file was
changed so recently that the next change might leave its times as they are.

Invariant: digests are taken only from a record that no other user can have written.
"""

import fcntl
import json
import os
import stat
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from kvpool.engine.digests import digest, digest_file
from kvpool.engine.stand_down import logger
from kvpool.protocol.plain_files import open_plain_file

POLL_SECONDS = 0.1
SILENCE_SECONDS = 30.0
CLOCK_TICK_SECONDS = 2.0  # the coarsest times that a file system keeps

_READERS = 4

Files = Mapping[str, Path]  # by their names within the model
Digests = dict[str, str]


def digest_files(files: Files, socket_path: str) -> Digests:
    statuses = _statuses(files)
    if max(changed for *_, changed in statuses.values()) / 1e9 > time.time() - CLOCK_TICK_SECONDS:
        return _read(files)
    path = f"{socket_path}.weights.{digest([os.geteuid(), statuses])[:32]}"
    with ExitStack() as cleanup:
        try:
            record = open_plain_file(path, os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, record)
            if digests := _await_turn(record, files):
                return digests
        except OSError:
            return _read(files)
        digests = _read_with_signs_of_life(files, record)
        with suppress(OSError):
            text = json.dumps(digests).encode()
            if _statuses(files) == statuses and os.pwrite(record, text, 0) == len(text):
                cleanup.pop_all()  # the lock lasts as long as this process
        return digests


def _await_turn(record: int, files: Files) -> Digests | None:
    """Return another engine's digests, or None once this one has the lock. Raises OSError if neither can be had."""
    status = os.fstat(record)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError
    last_sign, silent_since = status.st_mtime_ns, time.monotonic()
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(record, 0)
            return None
        status = os.fstat(record)
        with suppress(ValueError):  # it is not written yet
            digests = json.loads(os.pread(record, status.st_size, 0))
            if isinstance(digests, dict) and digests.keys() == files.keys():
                return digests
        if status.st_mtime_ns != last_sign:
            last_sign, silent_since = status.st_mtime_ns, time.monotonic()
        if time.monotonic() - silent_since >= SILENCE_SECONDS:
            raise TimeoutError
        time.sleep(POLL_SECONDS)


def _read_with_signs_of_life(files: Files, record: int) -> Digests:
    done = threading.Event()

    def give_signs() -> None:
        while not done.wait(POLL_SECONDS):
            with suppress(OSError):
                os.utime(record)

    signs = threading.Thread(target=give_signs, name="kvpool-weights-record", daemon=True)
    signs.start()
    try:
        return _read(files)
    finally:
        done.set()
        signs.join()


def _read(files: Files) -> Digests:
    logger.info("kvpool: reading the model's %d files for the fingerprint.", len(files))
    with ThreadPoolExecutor(_READERS, "kvpool-weights") as readers:
        return dict(zip(files, readers.map(digest_file, files.values()), strict=True))


def _statuses(files: Files) -> dict[str, tuple[int, ...]]:
    statuses = {name: path.stat() for name, path in files.items()}
    return {name: (s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()}
