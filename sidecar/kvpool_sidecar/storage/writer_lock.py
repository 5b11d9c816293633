"""Proof that a writer has no process left that could write to the pool.

A closed connection proves nothing, since ranks outlive their scheduler and a NIXL agent can outlive its daemon. Nor
does a lock on the daemon's own descriptor, which all who are passed it share, or on a file that can be deleted.

So the pool's file is opened anew for each process, and that open file description locks one byte, the writer's
`Mark`. The kernel drops such a lock when the description's last descriptor and last mapping are gone, and at no other
time: a frozen process keeps it. The lock is on the pool's inode, so no name in any folder matters, and the next daemon
finds it there. Locks are advisory and may lie past the end of a file, so they do not touch its content.

Invariant: an engine's process can map the pool only through a description that holds its writer's mark.
"""

import fcntl
import glob
import hashlib
import os
import struct
from typing import NewType

Mark = NewType("Mark", int)

_MARK_BITS = 62  # an offset is signed, and the end of a lock must fit too
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length and pid, as on every 64-bit Linux


def mark_of(writer: str) -> Mark:
    """`writer` is the same for all the processes of one engine."""
    return Mark(int.from_bytes(hashlib.sha256(writer.encode()).digest()[:8]) >> (64 - _MARK_BITS))


def open_as_writer(pool_fd: int, writer: str) -> int:
    """Return a new descriptor of the pool. `writer` lives while any process has it, or a mapping made from it.

    The caller must be the sidecar's user. An engine need not be, so it gets this descriptor over the socket.
    """
    fd = os.open(f"/proc/self/fd/{pool_fd}", os.O_RDWR)  # the file may have no other name
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, mark_of(writer), 1, 0))
    except OSError:
        os.close(fd)
        raise
    return fd


def is_living(pool_fd: int, mark: Mark) -> bool:
    return _one_lock_in(pool_fd, range(mark, mark + 1)) is not None


def living_marks(pool_fd: int) -> set[Mark]:
    """Return the marks of all writers that have a process. The kernel names one lock at a time, in no order."""
    marks, unsearched = set(), [range(1 << _MARK_BITS)]
    while unsearched:
        offsets = unsearched.pop()
        if offsets and (locked := _one_lock_in(pool_fd, offsets)) is not None:
            marks.add(Mark(locked.start))
            unsearched += [range(offsets.start, locked.start), range(locked.stop, offsets.stop)]
    return marks


class EarlierWriters:
    """Those that lived when this daemon started, and so may hold write leases that it knows nothing of."""

    def __init__(self, pool_fd: int, socket_path: str) -> None:
        self._pool_fd, self._socket_path = pool_fd, socket_path
        self._marks = living_marks(pool_fd)
        self._has_unmarked = True

    def account_for(self, writer: str) -> None:
        """It has listed its open writes."""
        self._marks.discard(mark_of(writer))

    def may_be_writing(self) -> bool:
        self._marks = {mark for mark in self._marks if is_living(self._pool_fd, mark)}
        self._has_unmarked = self._has_unmarked and _has_writer_of_first_release(self._socket_path)
        return bool(self._marks) or self._has_unmarked


def _has_writer_of_first_release(socket_path: str) -> bool:
    """Those hold no mark, but a lock on a file beside the socket. One may outlive an upgrade of its sidecar."""
    return any(map(_is_locked, glob.glob(f"{glob.escape(os.path.realpath(socket_path))}.*.*.lock")))


def _is_locked(path: str) -> bool:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # held, or unreadable, which is no proof of death either
        return True
    return False


def _one_lock_in(pool_fd: int, offsets: range) -> range | None:
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offsets.start, len(offsets), 0)
    kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(pool_fd, fcntl.F_OFD_GETLK, question))
    if kind == fcntl.F_UNLCK:
        return None
    return range(start, start + length if length else offsets.stop)  # a length of 0 reaches to the end
