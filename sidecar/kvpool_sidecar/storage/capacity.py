"""Find out whether a pool fits before allocating it: past a cgroup's limit the kernel kills instead of refusing."""

import os
from typing import NamedTuple

import psutil

from kvpool_common.api.sidecar_memory import DAEMON_BYTES, DISK_INDEX_BYTES, memory_beside_pool
from kvpool_sidecar.storage.cgroups import Cgroups
from kvpool_sidecar.storage.memory_file import huge_page_of, kernel_folder_of

INDEX_BYTES_PER_SLOT = 64

_MIB = 1 << 20
_HEADROOM_BYTES = 96 * _MIB  # that the processes take under load, beyond DAEMON_BYTES


class NotEnoughMemory(Exception):
    pass


class MemoryLimits(NamedTuple):
    """What can still be had, in bytes. None is no limit."""

    huge_page: int  # 0 for ordinary memory
    memory_limit: int | None
    pool_limit: int | None  # the cgroup's limit on hugepages
    free_pages: int  # on the machine, of the pool's kind
    free_in_folder: int | None
    hugepages_are_memory: bool = False  # whether they count against the memory limit too

    @classmethod
    def measure(cls, pool_fd: int) -> "MemoryLimits":
        disk = os.fstatvfs(pool_fd)
        in_folder = disk.f_bavail * disk.f_frsize if disk.f_blocks else None
        cgroups = Cgroups()
        memory_limit = cgroups.limit("memory", "memory")
        if not huge_page_of(disk):
            return cls(0, memory_limit, None, psutil.virtual_memory().available, in_folder)
        pages = kernel_folder_of(disk.f_bsize)
        free, reserved = (int((pages / name).read_text()) for name in ("free_hugepages", "resv_hugepages"))
        unit = f"{disk.f_bsize >> 30}GB" if disk.f_bsize >> 30 else f"{disk.f_bsize >> 20}MB"
        pool_limit = cgroups.limit("hugetlb", f"hugetlb.{unit}")
        return cls(
            disk.f_bsize,
            memory_limit,
            pool_limit,
            (free - reserved) * disk.f_bsize,
            in_folder,
            cgroups.counts_hugepages_as_memory(),
        )

    def beside_pool(self, size: int) -> int | None:
        """Return the memory left for the index."""
        if self.memory_limit is None:
            return None
        return self.memory_limit - DAEMON_BYTES - (0 if self.huge_page and not self.hugepages_are_memory else size)

    def disk_blocks(self, size: int, *, slots: int, buffers: int) -> int | None:
        """Return for how many blocks on a disk the index has memory."""
        if (spare := self.beside_pool(size)) is None:
            return None
        return max(0, spare - slots * INDEX_BYTES_PER_SLOT - buffers - _HEADROOM_BYTES) // DISK_INDEX_BYTES

    def require(self, size: int, *, allocated: int) -> None:
        """Raise unless a file of `size` bytes fits, of which `allocated` are there already."""
        kind = "hugepages" if self.huge_page else "memory"
        needs, lacking = f"The pool needs {_mib(size)} MiB of {kind}", size - allocated
        lower = "or lower the pool's size (spec.size, or --size)"
        if self.pool_limit is not None and size > self.pool_limit:
            raise NotEnoughMemory(
                f"{needs} but this container may use {_mib(self.pool_limit)} MiB. Raise its hugepages limit, {lower}."
            )
        if self.memory_limit is not None and (self.beside_pool(size) or 0) <= 0:
            if self.hugepages_are_memory:
                raise NotEnoughMemory(
                    f"{needs}, which this machine (memory_hugetlb_accounting) also counts against this container's "
                    f"memory limit of {_mib(self.memory_limit)} MiB. Raise that limit "
                    f"(spec.sidecar.resources.limits.memory) to {_mib(size + memory_beside_pool(size))}Mi."
                )
            raise NotEnoughMemory(
                f"{needs} and the sidecar {_mib(DAEMON_BYTES)} MiB of memory, but this container's memory limit is "
                f"{_mib(self.memory_limit)} MiB. Raise that limit, {lower}."
            )
        if lacking > self.free_pages:
            raise NotEnoughMemory(
                f"{needs} but this machine has {_mib(self.free_pages + allocated)} MiB free. Add {kind}, {lower}."
            )
        if self.free_in_folder is not None and lacking > self.free_in_folder:
            raise NotEnoughMemory(
                f"{needs} but its folder has room for {_mib(self.free_in_folder + allocated)} MiB. "
                f"Enlarge the volume behind --pool-dir, {lower}."
            )


def _mib(size: int) -> int:
    return round(size / _MIB)
