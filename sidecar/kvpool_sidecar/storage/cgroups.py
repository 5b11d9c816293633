"""Read the limits and counters of this process's cgroups, of either version."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._proc, self._mounts = root / "proc/self", root / "sys/fs/cgroup"

    def limit(self, controller: str, prefix: str) -> int | None:
        """Return the lowest limit from this process's cgroup up."""
        limits = []
        for folder, is_v2 in self._folders(controller):
            with suppress(OSError, ValueError):  # no such group in this container, or "max"
                limits.append(int((folder / f"{prefix}.{'max' if is_v2 else 'limit_in_bytes'}").read_text()))
        return min(limits, default=None)

    def counts_hugepages_as_memory(self) -> bool:
        mounts = (line.split() for line in (self._proc / "mounts").read_text(errors="replace").splitlines())
        return any(
            kind == "cgroup2" and "memory_hugetlb_accounting" in flags.split(",") for _, _, kind, flags, *_ in mounts
        )

    def throttled_seconds(self) -> float:
        """For how long a CPU limit has held this cgroup back."""
        counters = self._counters("cpu", v1="cpu.stat", v2="cpu.stat")
        return counters.get("throttled_usec", 0) / 1e6 + counters.get("throttled_time", 0) / 1e9

    def oom_kills(self) -> int:
        return self._counters("memory", v1="memory.oom_control", v2="memory.events").get("oom_kill", 0)

    def _counters(self, controller: str, *, v1: str, v2: str) -> dict[str, int]:
        """Those of the nearest cgroup that can be seen."""
        for folder, is_v2 in self._folders(controller):
            with suppress(FileNotFoundError):
                lines = (folder / (v2 if is_v2 else v1)).read_text().splitlines()
                return {name: int(count) for name, count in map(str.split, lines)}
        return {}

    def _folders(self, controller: str) -> Iterator[tuple[Path, bool]]:
        """From this process's cgroup up, each with whether it is of version 2."""
        for line in (self._proc / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield self._mounts / controllers / group, not controllers
