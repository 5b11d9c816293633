"""How a daemon's process is set up and ended. Standard library only, since the supervisor uses it too."""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvpool_common.descriptors import raise_descriptor_limit

_PR_SET_PDEATHSIG = 1
_CLOCK_OFFSET = time.time_ns() - time.monotonic_ns()


def steady_time_ns() -> int:
    """Since 1970, like `time.time_ns`, but it does not jump when the clock is set."""
    return time.monotonic_ns() + _CLOCK_OFFSET


def steady_time() -> float:
    return steady_time_ns() / 1e9


def set_up_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures reach us as errors, which we log once


def set_up_daemon() -> None:
    """Call this first. Children inherit all of it."""
    raise_descriptor_limit()
    # A core dump would carry the token and the pool to wherever the node keeps those. A limit on its size does not
    # bind a kernel that pipes dumps to a program, so all memory is left out instead.
    with suppress(FileNotFoundError, PermissionError):  # this kernel, or this process, writes none
        Path("/proc/self/coredump_filter").write_text("0")


def tune_for_latency() -> None:
    """Call this once start-up is over."""
    sys.setswitchinterval(0.0002)  # or a busy thread adds 5 ms to every call
    gc.freeze()  # or a full collection walks every imported module


def release_freed_memory() -> None:
    """glibc keeps what large arrays took, and that counts against the container's limit."""
    ctypes.CDLL(None).malloc_trim(0)


def stop_requested() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # Set from a thread: the handler may interrupt the main thread while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def start_vital_thread(name: str, work: Callable[[], None]) -> None:
    """Run `work` in the background. If it raises, end the process: a restart is safe, and limping on is not."""

    def run() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=run, name=name, daemon=True).start()


class StateLog:
    """Logs a state only when it differs from the last."""

    def __init__(self) -> None:
        self._last: str | None = None

    def note(self, level: int, message: str, *, state: str | None = None) -> None:
        if (state or message) != self._last:
            logging.log(level, "%s", message)
        self._last = state or message
