"""The sidecar's first process: it restarts a daemon that dies or freezes.

A container that exits makes its whole pod NotReady, and would take a healthy engine out of its Service. So this
process stays small, imports only the standard library, and outlives every fault of the daemon.
"""

import dataclasses
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from kvpool.protocol import deadlines
from kvpool_common.process import StateLog, set_up_logging, stop_requested
from kvpool_sidecar.crashes import STEADY_SECONDS, CrashLoop, records
from kvpool_sidecar.settings import Settings
from kvpool_sidecar.storage.memory_file import memory_file_in_place_of

HEARTBEAT_SECONDS = 0.5
CANNOT_START = 78  # the daemon has printed why

# In waits of one heartbeat, which unlike the clock do not pass while this process is itself frozen.
_FROZEN_AFTER = deadlines.FROZEN_DAEMON / HEARTBEAT_SECONDS
_STARTING_FOR = 120
_DAEMON_ENVIRONMENT = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "OPENBLAS_NUM_THREADS": "1"}


class _DaemonRun(NamedTuple):
    status: int
    froze: bool
    served_seconds: float | None  # None if it never got as far as serving

    @property
    def ending(self) -> str | None:
        if self.froze:
            return "is frozen"
        return None if self.status == CANNOT_START else f"ended with status {self.status}"


def supervise(settings: Settings) -> int:
    stop, signals, crash_loop = stop_requested(), _signal_pipe(), CrashLoop()
    settings = dataclasses.replace(settings, memory_file=memory_file_in_place_of(settings.pool_dir))
    if settings.leave_file and not _clear_leave_file(Path(settings.leave_file)):
        settings = dataclasses.replace(settings, leave_file=None)
    ever_served = False
    while True:
        run = _run_daemon(settings, stop, signals, crash_loop)
        if stop.is_set():
            return 0
        ever_served |= run.served_seconds is not None
        if not ever_served and not settings.keep_trying and run.status >= 0:
            return 1
        if stop.wait(crash_loop.crashed(run.ending, served_seconds=run.served_seconds or 0.0)):
            return 0


def _signal_pipe() -> int:
    """Return a pipe that the signal to stop makes readable, so that a hand-over need not wait for a heartbeat."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable)
    return readable


def _clear_leave_file(path: Path) -> bool:
    """Kubernetes also runs the hook that creates it when it restarts a container."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        logging.warning(
            "Ignoring --leave-file, since %s cannot be removed: %s. Name a file that this user may remove. "
            "Until then a hand-over begins at the signal to stop.",
            path,
            error.strerror,
        )
        return False
    return True


def _run_daemon(settings: Settings, stop: threading.Event, signals: int, crash_loop: CrashLoop) -> _DaemonRun:
    heartbeats, theirs = os.pipe()
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "kvpool_sidecar.daemon", settings.to_json(), str(os.getpid()), str(theirs)],
        pass_fds=[theirs] if settings.memory_file is None else [theirs, settings.memory_file],
        stderr=subprocess.PIPE,
        env=_DAEMON_ENVIRONMENT | dict(os.environ),
    )
    os.close(theirs)
    relay = threading.Thread(target=_relay_log, args=(daemon.stderr, crash_loop), daemon=True)
    relay.start()
    froze, served_seconds = _watch(daemon.pid, heartbeats, stop, signals, crash_loop)
    if froze:
        daemon.kill()
    elif stop.is_set():
        daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(_wait_for_hand_over(daemon.pid, heartbeats, settings.hand_over_seconds))
    status = _kill_and_reap(daemon, stop)
    os.close(heartbeats)
    relay.join(HEARTBEAT_SECONDS)  # no longer: the daemon's NIXL agent has the pipe too, and may be slow to die
    return _DaemonRun(status, froze, served_seconds)


def _watch(
    daemon: int, heartbeats: int, stop: threading.Event, signals: int, crash_loop: CrashLoop
) -> tuple[bool, float | None]:
    """Wait until the daemon ends, freezes or is to stop. Return whether it froze, and for how long it served."""
    first_beat, served_seconds, silent = None, None, 0
    while not stop.is_set():
        readable = select.select([heartbeats, signals], [], [], HEARTBEAT_SECONDS)[0]
        if signals in readable:
            stop.wait(HEARTBEAT_SECONDS)  # its handler is about to set it
        elif not readable:
            if _is_held(daemon):
                break
            silent += 1
        elif os.read(heartbeats, 4096):
            first_beat = first_beat or time.monotonic()
            served_seconds, silent = time.monotonic() - first_beat, 0
            if served_seconds >= STEADY_SECONDS:
                crash_loop.end()
        else:
            break
        if silent > (_FROZEN_AFTER if first_beat else _STARTING_FOR):
            return True, served_seconds
        _reap_orphans(daemon)
    return False, served_seconds


def _wait_for_hand_over(daemon: int, heartbeats: int, seconds: float) -> float:
    """A daemon that is told to stop beats for as long as it hands over. Return how long it still has to end."""
    last_beat = time.monotonic()
    deadline = last_beat + seconds
    while time.monotonic() < last_beat + deadlines.STOP_DAEMON:
        if not select.select([heartbeats], [], [], HEARTBEAT_SECONDS)[0]:
            if _is_held(daemon):
                return 0.0
        elif not os.read(heartbeats, 4096):
            break
        elif last_beat < deadline:
            last_beat = time.monotonic()
    return max(0.0, last_beat + deadlines.STOP_DAEMON - time.monotonic())


def _kill_and_reap(daemon: subprocess.Popen[bytes], stop: threading.Event) -> int:
    """Return its status. One that the kernel holds is not awaited once the sidecar is to stop."""
    daemon.kill()
    log = StateLog()
    while True:
        with suppress(subprocess.TimeoutExpired):
            return daemon.wait(HEARTBEAT_SECONDS)
        if _is_held(daemon.pid):
            log.note(
                logging.ERROR,
                "The daemon has ended, but the kernel holds it, with its ports and files, until a device answers. "
                "No other can start until then. Check the disk, or the server behind it.",
            )
            if stop.is_set():
                return -signal.SIGKILL


def _is_held(daemon: int) -> bool:
    """Whether all that is left of it is threads in uninterruptible sleep, as in a call to a disk that is stuck."""
    states = set()
    for thread in Path(f"/proc/{daemon}/task").glob("*"):
        with suppress(OSError):  # it has just ended
            states.add((thread / "stat").read_bytes().rpartition(b") ")[2][:1])
    return states == {b"Z", b"D"}


def _relay_log(output: IO[bytes], crash_loop: CrashLoop) -> None:
    with output:
        for record in filter(crash_loop.is_news, records(output)):
            with suppress(OSError):  # a log that cannot be written must not block the daemon on a full pipe
                os.write(sys.stderr.fileno(), record)


def _reap_orphans(daemon: int) -> None:
    """As a container's first process, this one inherits the NIXL agents of dead daemons."""
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != daemon:
        os.waitpid(ended.si_pid, 0)


if __name__ == "__main__":
    set_up_logging()
    sys.exit(supervise(Settings.from_json(sys.argv[1])))
