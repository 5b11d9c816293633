"""What another process has used."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil


class CpuMeter:
    """The CPU time of all of a process's threads, from its CPU clock: /proc counts in steps of 10 ms."""

    def __init__(self, pid: int) -> None:
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        self._clock = clock.value
        self.longest_call = 0.0

    def seconds(self) -> float:
        return time.clock_gettime(self._clock)

    @contextmanager
    def call(self) -> Iterator[None]:
        """All that the process does during one call counts, so `longest_call` bounds its pauses from above."""
        start = self.seconds()
        yield
        self.longest_call = max(self.longest_call, self.seconds() - start)


def cpu_seconds(meter: CpuMeter, work: Callable[[], object], *, times: int = 1) -> float:
    start = meter.seconds()
    for _ in range(times):
        work()
    return meter.seconds() - start


def peak_bytes(pid: int) -> int:
    """The most resident memory that a process has had."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def bytes_beside_pool(pid: int) -> int:
    """Resident memory of a process and its descendants, less the pool's file. A library counts once for each user."""
    mappings = (mapping for process in family(pid) for mapping in process.memory_maps())
    return sum(mapping.rss for mapping in mappings if not mapping.path.endswith("/pool"))
