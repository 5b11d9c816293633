"""Handles on daemons that run as child processes: start one, signal it, and call its admin API."""

import http.client
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

_STOP_SECONDS = 15.0


class DaemonProcess:
    def __init__(self, command: str, folder: Path, flags: list[str], *, ports: tuple[int, int]) -> None:
        self.listen, self.admin = (f"127.0.0.1:{port}" for port in ports)
        self.flags = flags  # may be changed between `stop` and `start`
        self.folder, self._command, self._log = folder, command, folder / "log"
        self._process: subprocess.Popen[bytes] | None = None
        self.started = False  # and not stopped or killed since
        folder.mkdir(0o700)

    @property
    def pid(self) -> int:
        assert self._process is not None, "it has been started"
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def daemon_pid(self) -> int:
        return self.pid

    def start(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KVPOOL_")}
        command = [self._command, "--listen", self.listen, "--admin", self.admin, *self.flags]
        self.started = True
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvpool_cli", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"OPENBLAS_NUM_THREADS": "1"} | environment,
            )

    def terminate(self) -> None:
        self.started = False
        if self._process:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)

    def stop(self, seconds: float = _STOP_SECONDS) -> int | None:
        """Return the exit status, or None if it had to be killed."""
        self.terminate()
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                return self._process.wait(seconds)
        self.kill()
        return None

    def kill(self) -> None:
        self.started = False
        if self._process and self.running:
            family = psutil.Process(self.pid).children(recursive=True)
            self._process.kill()
            self._process.wait()
            while any(_is_alive(process) for process in family):  # they die with their parents
                time.sleep(0.01)

    def get(self, path: str) -> Any:
        return json.loads(self._expect_ok("GET", path))

    def post(self, path: str) -> Any:
        return json.loads(self._expect_ok("POST", path))

    def metrics_text(self) -> str:
        return self._expect_ok("GET", "/metrics")

    def request(self, method: str, path: str, headers: dict[str, str] | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection(self.admin, timeout=30)) as connection:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def is_ready(self) -> bool:
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def _expect_ok(self, method: str, path: str) -> str:
        status, body = self.request(method, path)
        if status != 200:
            raise OSError(f"{method} {path} answered {status}: {body}")
        return body


class SidecarProcess(DaemonProcess):
    def __init__(self, folder: Path, flags: list[str], *, ports: tuple[int, int], size: int | str) -> None:
        self.name, self.socket, self.pool_dir = folder.name, str(folder / "socket"), folder / "pool"
        own = ["--size", str(size), "--pool-dir", str(self.pool_dir), "--socket", self.socket, "--name", self.name]
        super().__init__("sidecar", folder, [*own, *flags], ports=ports)

    def daemon_pid(self) -> int:
        """The daemon that the supervisor is running now."""
        return int(psutil.Process(self.pid).children()[0].pid)


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A dying process shows as a zombie while its other threads still hold its ports and locks.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
