"""The pool's file: allocated whole, reused across restarts, and formatted in place.

It is never unlinked or shrunk, since an engine may still map it. Only the sidecar's user can open it: engines are
passed a descriptor.
"""

import dataclasses
import fcntl
import logging
import mmap
import os
import secrets
import uuid
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.layout import PAGE_BYTES, Bytes, Header, slots_in
from kvpool_common.errors import StartupError
from kvpool_sidecar.storage.capacity import MemoryLimits, NotEnoughMemory
from kvpool_sidecar.storage.folders import make_folder
from kvpool_sidecar.storage.memory_file import FILE_NAME

_ON_THE_MEDIUM = bytes(16)
_RESET_TIMES = slice(128, 152)  # in the header's page. They are zero in a file whose sidecar kept no such times.
_GENERATION_BITS = 44  # those above are the carving's mark, so that a wiped table does not pass for an empty one


class PoolFile:
    header: Header
    memory: Bytes
    limits: MemoryLimits

    def __init__(self, folder: Path, size: int, memory_file: int | None = None) -> None:
        """With `memory_file`, the pool is in that file and not in `folder`."""
        self._path, self.size = folder / FILE_NAME, size
        self._boot_id = uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).bytes
        self.fd = _open_alone(self._path) if memory_file is None else memory_file
        status = os.fstat(self.fd)
        self.inode = status.st_dev, status.st_ino

    @property
    def reset_times(self) -> NDArray[np.int64]:
        """The cells of `ResetTimes`."""
        return self.memory[_RESET_TIMES].view("<i8")

    def allocate(self) -> None:
        """Reserve every page, so that no process meets SIGBUS later, and read or format the header."""
        self.limits, status = MemoryLimits.measure(self.fd), os.fstat(self.fd)
        if page := self.limits.huge_page:
            self.size = max(page, self.size // page * page)
        self.limits.require(self.size, allocated=min(self.size, status.st_blocks * 512))
        try:
            os.posix_fallocate(self.fd, 0, self.size)
            self._mapped = mmap.mmap(self.fd, self.size)
        except OSError as error:
            raise NotEnoughMemory(
                f"The pool's {self.size >> 20} MiB cannot be allocated in {self._path.parent}: {error.strerror}. "
                "Free some memory, or lower the pool's size (spec.size, or --size)."
            ) from error
        self.memory = np.frombuffer(self._mapped, np.uint8)
        header = Header.read(self.memory)
        if header is None:
            self.reset_times[:] = 0
            self.format("its header is damaged or of another format" if status.st_size else None)
        elif header.size != self.size or header.slots != self._slots_for(header.block_bytes):
            self.format(f"its size was {header.size} bytes and is now {self.size}")
        elif header.boot_id not in (self._boot_id, _ON_THE_MEDIUM):
            self.format("the machine went down while it was in use")
        elif (header.table(self.memory).generations >> _GENERATION_BITS != _mark(header)).any():
            self.format("the generations in its slot table are damaged")
        else:
            self._write(dataclasses.replace(header, boot_id=self._boot_id))

    def format(self, why: str | None = None) -> None:
        """Void every grant. The table and the slots are left alone, since an engine may still be writing."""
        if why:
            logging.warning("Formatting %s again, because %s.", self._path, why)
        self._write(Header(secrets.randbits(63), self.size, 0, 0, self._boot_id))

    def carve(self, block_bytes: int) -> None:
        """Cut the file into empty slots. No process may hold a write lease."""
        self.format()
        header = Header(secrets.randbits(63), self.size, block_bytes, self._slots_for(block_bytes), self._boot_id)
        self.memory[PAGE_BYTES : header.data_offset] = 0
        header.table(self.memory).generations[:] = _mark(header) << _GENERATION_BITS
        self._write(header)

    def close(self) -> None:
        """Make the file good for another boot too, in case it lies on a disk."""
        self._mapped.flush()
        self._write(dataclasses.replace(self.header, boot_id=_ON_THE_MEDIUM))

    def _slots_for(self, block_bytes: int) -> int:
        return slots_in(self.size, block_bytes) if block_bytes else 0

    def _write(self, header: Header) -> None:
        header.write(self.memory)
        self._mapped.flush(0, PAGE_BYTES)
        self.header = header


def _open_alone(path: Path) -> int:
    """Open the file, closed to other users and locked against other sidecars."""
    try:
        make_folder(path.parent)
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if (owner := os.fstat(fd).st_uid) != os.geteuid():
            raise StartupError(
                f"{path} belongs to user {owner}, who could read and forge its blocks. Remove it, run the sidecar "
                "as that user, or choose another --pool-dir."
            )
        os.fchmod(fd, 0o600)
        # Through a descriptor of its own, or a NIXL agent that outlives its daemon would hold the lock.
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise StartupError(f"Another sidecar is using {path}. Give each its own --pool-dir.") from error
    except OSError as error:
        raise StartupError(f"Cannot open {path}: {error.strerror}. Name a writable --pool-dir.") from error
    return fd


def _mark(header: Header) -> int:
    return header.pool_id >> _GENERATION_BITS | 1
