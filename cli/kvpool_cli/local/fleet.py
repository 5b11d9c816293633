"""A metaserver and sidecars as real processes on loopback, for replays, benchmarks and tests."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Self

from kvpool_cli.local.ports import Ports
from kvpool_cli.local.processes import DaemonProcess, SidecarProcess
from kvpool_common.errors import StartupError


class Fleet:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="kvpool-", dir="/dev/shm"))
        self.sidecars: list[SidecarProcess] = []
        self._metaserver: DaemonProcess | None = None
        self._ports = Ports()

    def metaserver(self, *flags: str, start: bool = True) -> DaemonProcess:
        self._metaserver = DaemonProcess("metaserver", self.folder / "metaserver", list(flags), ports=self._two_ports())
        if start:
            self._metaserver.start()
        return self._metaserver

    def sidecar(self, *flags: str, size: int | str = "64Mi", start: bool = True) -> SidecarProcess:
        joining = ["--metaserver", self._metaserver.listen] if self._metaserver else []
        folder = self.folder / f"sidecar-{len(self.sidecars)}"
        self.sidecars.append(SidecarProcess(folder, [*joining, *flags], ports=self._two_ports(), size=size))
        if start:
            self.sidecars[-1].start()
        return self.sidecars[-1]

    def wait_ready(self, seconds: float = 120.0) -> None:
        """Wait until all that were started serve, and the sidecars can fetch from each other."""
        deadline = time.monotonic() + seconds
        for daemon in self._daemons():
            while daemon.started and not self._is_ready(daemon):
                if not daemon.running or time.monotonic() > deadline:
                    raise StartupError(f"A daemon did not start. {' '.join(daemon.log().splitlines()[-3:])}")
                time.sleep(0.1)

    def free_port(self) -> int:
        return self._ports.take()

    def close(self) -> None:
        for daemon in self._daemons():
            daemon.kill()
        self._ports.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _daemons(self) -> list[DaemonProcess]:
        return [*filter(None, [self._metaserver]), *self.sidecars]

    def _is_ready(self, daemon: DaemonProcess) -> bool:
        metaserver = self._metaserver
        if not daemon.is_ready():
            return False
        if metaserver is None or not metaserver.running or metaserver.listen not in daemon.flags:
            return True
        return any(m["address"] == daemon.listen and m["transport"] != "none" for m in metaserver.get("/v1/members"))

    def _two_ports(self) -> tuple[int, int]:
        return self.free_port(), self.free_port()
