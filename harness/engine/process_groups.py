"""End an engine with all that it has started."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

_QUEUES = "/dev/shm/psm_"  # vLLM's message queues, which a killed engine leaves behind


def end_group(leader):
    """vLLM's supervisor gives each data parallel rank a process group of its own."""
    processes, queues = [], set()
    with suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            queues |= {file.path for file in process.open_files() if file.path.startswith(_QUEUES)}
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for path in queues:
        Path(path).unlink(missing_ok=True)
