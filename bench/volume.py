"""A scratch folder on the disk that is measured, and what `fio` gets from that disk."""

import itertools
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.contender import ContenderFailed

_IN_MEMORY = ("tmpfs", "ramfs")
_FIO_OPTIONS = ("--direct=1", "--ioengine=libaio", "--bs=1M", "--iodepth=16")


@contextmanager
def scratch_folder(parent: Path, *, needs: int) -> Iterator[Path]:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="bench-disk-", dir=parent)
    except OSError as error:
        raise ContenderFailed(f"{parent} cannot be written: {error.strerror}. Pass another --disk-dir.") from error
    with scratch as folder:
        kind = subprocess.check_output(["stat", "--file-system", "--format=%T", folder], text=True).strip()
        if kind in _IN_MEMORY:
            raise ContenderFailed(f"{parent} is in memory ({kind}). Pass a folder on a disk as --disk-dir.")
        if (free := shutil.disk_usage(folder).free) < needs:
            raise ContenderFailed(
                f"These rows need {needs / 1e9:.1f} GB, and {parent} has {free / 1e9:.1f}. Pass another --disk-dir."
            )
        yield Path(folder)


def disk_flags(folder: Path, size: int) -> list[str]:
    """Return a sidecar's flags for a disk whose write rate holds nothing back."""
    return ["--disk-dir", str(folder), "--disk-size", str(size), "--disk-write-rate", "100Gi"]


class Fio:
    """Each turn takes the next stretch of one file, which is first written in full. The methods return GB/s."""

    def __init__(self, folder: Path, *, size: int, turn_bytes: int) -> None:
        if not shutil.which("fio"):
            raise ContenderFailed("fio is not installed. Run `make bench-tools`.")
        self._folder, self._turn_bytes = folder, turn_bytes
        self._offsets = itertools.cycle(range(0, size, turn_bytes))
        self._run("write", 0, size)

    def write(self) -> float:
        return self._run("write", next(self._offsets), self._turn_bytes)

    def read(self) -> float:
        return self._run("read", next(self._offsets), self._turn_bytes)

    def _run(self, way: str, offset: int, size: int) -> float:
        job = ["--name=bench", "--filename=fio", f"--rw={way}", f"--offset={offset}", f"--size={size}"]
        command = ["fio", "--output-format=json", *job, *_FIO_OPTIONS]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise ContenderFailed(f"fio failed: {done.stderr.strip()}")
        return float(json.loads(done.stdout)["jobs"][0][way]["bw_bytes"] / 1e9)
