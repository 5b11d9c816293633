"""The sidecar's first process: it restarts a daemon that dies or freezes.

A container that exits makes its whole pod NotReady, and would take a healthy engine out of its Service. So this
process stays small, imports only the standard library, and outlives every fault of the daemon.
"""

import logging
import os
import select
import subprocess
import sys
import threading
from contextlib import suppress

from kvpool_common.process import set_up_logging, stop_requested
from kvpool_sidecar.settings import Settings

HEARTBEAT_SECONDS = 0.5
CANNOT_START = 78  # the daemon has printed why

# In waits of one heartbeat, which unlike the clock do not pass while this process is itself frozen.
_FROZEN_AFTER = 10
_STARTING_FOR = 120
_STOP_SECONDS = 8.0
_DAEMON_ENVIRONMENT = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0", "OPENBLAS_NUM_THREADS": "1"}


def supervise(settings: Settings) -> int:
    stop = stop_requested()
    ever_served, failed_starts = False, 0
    while True:
        status, served = _run_daemon(settings, stop)
        if stop.is_set():
            return 0
        ever_served |= served
        if not ever_served and not settings.keep_trying and status >= 0:
            return 1
        if status != CANNOT_START:
            logging.warning("The daemon ended with status %d. Starting it again.", status)
        failed_starts = 0 if served or status < 0 else failed_starts + 1
        if stop.wait(min(10.0, failed_starts**2 / 2)):
            return 0


def _run_daemon(settings: Settings, stop: threading.Event) -> tuple[int, bool]:
    """Return the daemon's exit status, and whether it got as far as serving."""
    heartbeats, theirs = os.pipe()
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", "kvpool_sidecar.daemon", settings.to_json(), str(os.getpid()), str(theirs)],
        pass_fds=[theirs],
        env=_DAEMON_ENVIRONMENT | dict(os.environ),
    )
    os.close(theirs)
    served, silent = False, 0
    while not stop.is_set():
        if not select.select([heartbeats], [], [], HEARTBEAT_SECONDS)[0]:
            silent += 1
        elif os.read(heartbeats, 4096):
            served, silent = True, 0
        else:
            break
        if silent > (_FROZEN_AFTER if served else _STARTING_FOR):
            logging.warning("The daemon is frozen.")
            daemon.kill()
            break
        _reap_orphans(daemon.pid)
    if stop.is_set():
        daemon.terminate()
    with suppress(subprocess.TimeoutExpired):
        daemon.wait(_STOP_SECONDS)
    daemon.kill()
    status = daemon.wait()
    os.close(heartbeats)
    return status, served


def _reap_orphans(daemon: int) -> None:
    """As a container's first process, this one inherits the NIXL agents of dead daemons."""
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != daemon:
        os.waitpid(ended.si_pid, 0)


if __name__ == "__main__":
    set_up_logging()
    sys.exit(supervise(Settings.from_json(sys.argv[1])))
