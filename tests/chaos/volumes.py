"""Volumes that the run makes for itself, and what can be done to them. All but `Folder` need root."""

import os
import random
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.support import eventually

_SIZE = 128 << 20
_LONGEST_THROTTLE_SECONDS = 90
_CGROUPS = Path("/sys/fs/cgroup")


def _run(*command):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout


class Folder:
    def __init__(self, path):
        self.path = path
        path.mkdir(exist_ok=True)

    def files(self):
        return sorted(self.path.glob("*/*.blocks"))

    def empty(self):
        for folder in self.path.glob("kvpool-*"):
            shutil.rmtree(folder)

    def admit(self, pid):
        """Call this for each sidecar that uses the volume."""


def cut_short(file, chance=random):
    os.truncate(file, int(file.stat().st_size * chance.uniform(0.3, 0.7)))


def flip_bits(file, offsets):
    with file.open("r+b", buffering=0) as opened:
        for offset in offsets:
            if byte := os.pread(opened.fileno(), 1, offset):
                os.pwrite(opened.fileno(), bytes([byte[0] ^ 1]), offset)
        os.fsync(opened.fileno())


@contextmanager
def mounted(path, *arguments):
    path.mkdir(exist_ok=True)
    _run("mount", *arguments, path)
    try:
        yield
    finally:
        _run("umount", "--lazy", path)


class Device(Folder):
    """An ext4 on a loop device, and a cgroup that can throttle that device alone."""

    def __init__(self, path, cgroup):
        super().__init__(path)
        self._cgroup, number = cgroup, path.stat().st_dev
        self._number = f"{os.major(number)}:{os.minor(number)}"

    @classmethod
    @contextmanager
    def made_at(cls, path):
        image = path.with_suffix(".image")
        _run("mkfs.ext4", "-q", "-m0", "-b4096", "-Elazy_itable_init=0,lazy_journal_init=0", image, f"{_SIZE >> 10}k")
        parent = _CGROUPS / "blkio" if (_CGROUPS / "blkio").exists() else _CGROUPS
        (cgroup := parent / f"kvpool-chaos-{os.getpid()}-{path.name}").mkdir()
        try:
            with mounted(path, "-o", "loop", image):
                yield cls(path, cgroup)
        finally:
            eventually(lambda: cgroup.rmdir() or True)

    def admit(self, pid):
        (self._cgroup / "cgroup.procs").write_text(str(pid))
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(ProcessLookupError):
                (self._cgroup / "cgroup.procs").write_text(str(child.pid))

    def written_bytes(self):
        """By the device's own count, and so with the file system's journal."""
        _run("sync", "--file-system", self.path)
        return int(Path(f"/sys/dev/block/{self._number}/stat").read_text().split()[6]) * 512

    def cached_bytes(self):
        return sum(map(int, _run("fincore", "--bytes", "--noheadings", "--output=RES", *self.files()).split()))

    @contextmanager
    def full(self):
        with (filler := self.path / "filler").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.path).free - (256 << 10))
        try:
            yield
        finally:
            filler.unlink()

    @contextmanager
    def immutable(self):
        """The kernel remounts nothing read-only while files are open for writing. This also refuses their writes."""
        folder = self.files()[0].parent
        _run("chattr", "+i", folder)
        try:
            _run("chattr", "-R", "+i", folder)
            yield
        finally:
            _run("chattr", "-R", "-i", folder)

    @contextmanager
    def read_only(self):
        _run("mount", "-o", "remount,ro", self.path)
        try:
            yield
        finally:
            _run("mount", "-o", "remount,rw", self.path)

    @contextmanager
    def throttled(self, rate):
        """To so many bytes a second. A shell lifts it, also if the run is killed, since nothing can kill who waits."""
        lifting = "; ".join(f"echo {line} > {file}" for file, line in self._limits(None))
        script = f"read -t {_LONGEST_THROTTLE_SECONDS}; {lifting}"
        with subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE, start_new_session=True):
            for file, line in self._limits(rate):
                file.write_text(line)
            yield

    def _limits(self, rate):
        if self._cgroup.parent == _CGROUPS:
            return [(self._cgroup / "io.max", f"{self._number} rbps={rate or 'max'} wbps={rate or 'max'}")]
        files = (self._cgroup / f"blkio.throttle.{way}_bps_device" for way in ("read", "write"))
        return [(file, f"{self._number} {rate or 0}") for file in files]
