"""One file of a disk, which this process has locked. All I/O is direct, so the page cache stays out of its cgroup."""

import errno
import fcntl
import mmap
import os
import stat
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.index import Rows
from kvpool.protocol.keys import Indices, Mask, runs
from kvpool.protocol.layout import PAGE_BYTES, Bytes
from kvpool_sidecar.disk.format import PAGE_ROWS, RECORD, Damaged, Seal, State, pages_for


def aligned(size: int) -> Bytes:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # with huge pages, a large read or write is fewer requests to the device
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class LockedFile:
    """It is closed once nothing refers to it, since a read that is stuck may outlast its owner's interest."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        """Raises BlockingIOError if another has it, and FileNotFoundError if that one has removed it."""
        self.path = path
        self.fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0), 0o600)
        weakref.finalize(self, os.close, self.fd)
        fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(self.fd)
        if not (status.st_nlink and stat.S_ISREG(status.st_mode)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        with suppress(OSError):  # a file system without direct I/O has its pages dropped in `sync`
            fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_DIRECT)

    def read(self, offset: int, into: Bytes) -> int:
        """Return how many bytes the file had there. The rest is zeroed."""
        count = os.preadv(self.fd, [into.data], offset)
        into[count:] = 0
        return count

    def write(self, offset: int, data: Bytes) -> None:
        while len(data):  # after a short write, the next one says why
            count = os.pwrite(self.fd, data.data, offset)
            offset, data = offset + count, data[count:]

    def allocate(self, size: int) -> None:
        try:
            os.posix_fallocate(self.fd, 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            os.ftruncate(self.fd, size)

    def sync(self) -> None:
        os.fdatasync(self.fd)
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def release(self) -> None:
        with suppress(OSError):
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


class Segment:
    """Its rows count from 0. The methods raise OSError."""

    def __init__(self, file: LockedFile, seal: Seal, state: State) -> None:
        self.file, self.seal, self.state, self.geometry = file, seal, state, seal.geometry

    @property
    def size(self) -> int:
        return self.geometry.offset_of(self.state.rows)

    def rows_within(self, size: int) -> int:
        return min(self.state.rows, max(0, size - self.geometry.offset_of(0)) // self.geometry.slot_bytes)

    def cut_to(self, rows: int) -> None:
        self.state = self.state._replace(rows=rows)
        if rows:
            self.write_state(self.state)
            os.ftruncate(self.file.fd, self.size)
        else:
            self.file.remove()

    def write_state(self, state: State) -> None:
        self.state = state
        self._write_pages(0, [self.seal.header(state)])

    def read_table(self) -> tuple[NDArray[np.void], int]:
        """Return a record for each row, and how many pages were damaged. Those have empty records."""
        pages, damaged = aligned(pages_for(self.state.rows) * PAGE_BYTES), 0
        self.file.read(PAGE_BYTES, pages)
        parts = []
        for number, page in enumerate(pages.reshape(-1, PAGE_BYTES)):
            try:
                parts.append(self.seal.records_in(number, page.tobytes()))
            except Damaged:
                parts.append(bytes(PAGE_ROWS * RECORD.itemsize))
                damaged += 1
        return np.frombuffer(bytearray().join(parts), RECORD)[: self.state.rows], damaged

    def write_table(self, pages: dict[int, bytes]) -> int:
        """`pages` has the records of some pages, in rising order. Return how many bytes that has written."""
        numbers = np.array(list(pages), np.intp)
        for first, _, count in zip(*(part.tolist() for part in runs(numbers, numbers)), strict=True):
            self._write_pages(1 + first, [self.seal.table_page(n, pages[n]) for n in range(first, first + count)])
        return len(pages) * PAGE_BYTES

    def read_slots(self, rows: Rows, into: Bytes) -> None:
        for offset, part in self._runs(rows, np.arange(len(rows)), into):
            self.file.read(offset, part)

    def write_slots(self, rows: Rows, slots: Bytes, *, only: Mask) -> None:
        for offset, part in self._runs(rows[only], only.nonzero()[0], slots):
            self.file.write(offset, part)

    def _runs(self, rows: Rows, positions: Indices, slots: Bytes) -> list[tuple[int, Bytes]]:
        spans = zip(*(part.tolist() for part in runs(rows, positions)), strict=True)
        return [(self.geometry.offset_of(row), slots[start : start + count].ravel()) for row, start, count in spans]

    def _write_pages(self, first: int, pages: list[bytes]) -> None:
        data = aligned(len(pages) * PAGE_BYTES)
        data[:] = np.frombuffer(b"".join(pages), np.uint8)
        self.file.write(first * PAGE_BYTES, data)
