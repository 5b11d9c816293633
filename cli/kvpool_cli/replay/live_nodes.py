"""The processes of a replay: a metaserver, and a sidecar for each node, which a rollout can replace."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import SidecarProcess
from kvpool_common.api.hand_over import EXIT_SECONDS, HandOver, Loss
from kvpool_common.api.roles import Role
from kvpool_common.api.status import Unwritten

PATIENCE_SECONDS = 60.0  # a busy machine should slow a replay down, and change no result


class ReplayFailed(Exception):
    pass


class Disks(NamedTuple):
    """Each sidecar has one of its own, which ends with it and has no cap on writes."""

    folder: Path
    size: int


class LiveNodes:
    """The first sidecars hand nothing over when they leave. They take what others hand over all the same."""

    def __init__(self, fleet: Fleet, roles: list[Role], *, size: int, disks: Disks | None = None) -> None:
        self.roles, self.disks, self.new_ones_hand_over = roles, disks, False
        self._fleet, self._size = fleet, size
        self.metaserver = fleet.metaserver(start=False)
        self.sidecars = [self._start(role) for role in roles]

    @contextmanager
    def serving(self, policy: str) -> Iterator[None]:
        """Run the metaserver, and leave the pools empty."""
        self.metaserver.flags = ["--policy", policy]
        self.metaserver.start()
        self._fleet.wait_ready()
        yield
        for sidecar in self.sidecars:
            sidecar.post("/v1/reset")
        self.metaserver.stop()

    def start_new(self, node: int) -> None:
        """The node's old sidecar runs on until `stop`."""
        self.sidecars[node] = self._start(self.roles[node])
        self._fleet.wait_ready()

    def stop(self, sidecar: SidecarProcess) -> int:
        """Send it SIGTERM, wait until it has ended, and return how many blocks it has handed over."""
        if sidecar.stop(PATIENCE_SECONDS + EXIT_SECONDS) != 0:
            raise lost(sidecar)
        records = map(HandOver.model_validate, self.metaserver.get("/v1/hand-overs"))
        record = next((each for each in records if each.name == sidecar.name), HandOver())
        if record.lost and record.cause not in (Loss.NO_ROOM, Loss.NO_TAKER):
            raise ReplayFailed(f"A hand-over was cut short. {record.describe()} Run it again with more free CPU.")
        return record.handed_over

    def require_healthy_disks(self) -> None:
        for status in (sidecar.get("/v1/status") for sidecar in self.sidecars if self.disks):
            if status["stats"]["diskUnwritten"][Unwritten.FAILED]:
                cause = status["notices"].get("disk", "")
                raise ReplayFailed(f"A sidecar could not write to its disk. {cause} TMPDIR chooses the folder.")

    def _start(self, role: Role) -> SidecarProcess:
        seconds = PATIENCE_SECONDS if self.new_ones_hand_over else 0
        flags = ["--role", role, "--hand-over-seconds", str(seconds)]
        if self.disks:
            flags += ["--disk-dir", str(self.disks.folder / str(len(self._fleet.sidecars))), "--disk-ephemeral"]
            flags += ["--disk-size", str(self.disks.size), "--disk-write-rate", "1Pi"]
        return self._fleet.sidecar(*flags, size=self._size)


def insist(sidecar: SidecarProcess, attempt: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not attempt():
        if not sidecar.running or time.monotonic() > deadline:
            raise lost(sidecar)
        time.sleep(0.02)


def lost(sidecar: SidecarProcess) -> ReplayFailed:
    last_words = " ".join(sidecar.log().splitlines()[-2:])
    return ReplayFailed(f"A sidecar stopped answering or lost its metaserver. Its log ends: {last_words}")
