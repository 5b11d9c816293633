"""A writer lives exactly as long as some process can reach the pool in its name. The pool here has no path."""

import ctypes
import mmap
import os

import pytest

from kvpool_sidecar.storage.writer_lock import is_living, living_marks, mark_of, open_as_writer


@pytest.fixture
def pool():
    fd = os.memfd_create("pool")
    os.ftruncate(fd, mmap.PAGESIZE)
    yield fd
    os.close(fd)


def test_a_writer_lives_until_the_last_of_its_processes_has_let_go(pool):
    scheduler, rank = open_as_writer(pool, "engine"), open_as_writer(pool, "engine")

    os.close(scheduler)
    assert is_living(pool, mark_of("engine"))
    assert not is_living(pool, mark_of("another"))

    os.close(rank)
    assert not is_living(pool, mark_of("engine"))


def test_a_mapping_keeps_its_writer_alive_with_every_descriptor_closed(pool):
    libc = ctypes.CDLL(None)  # Python's mmap would keep a descriptor
    libc.mmap.restype = ctypes.c_void_p
    size, fd = ctypes.c_size_t(mmap.PAGESIZE), open_as_writer(pool, "engine")
    address = libc.mmap(None, size, mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_long(0))

    os.close(fd)
    assert is_living(pool, mark_of("engine"))

    libc.munmap(ctypes.c_void_p(address), size)
    assert not is_living(pool, mark_of("engine"))


def test_a_new_daemon_finds_every_living_writer_without_knowing_a_name(pool):
    writers = {f"engine {number}": open_as_writer(pool, f"engine {number}") for number in range(100)}
    os.close(writers.pop("engine 7"))

    assert living_marks(pool) == set(map(mark_of, writers))

    for fd in writers.values():
        os.close(fd)
    assert living_marks(pool) == set()
