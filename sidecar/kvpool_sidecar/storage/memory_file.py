"""Get hugepages for a sidecar that may not write to its hugetlbfs folder. Standard library only, for the supervisor.

A pod's hugepage volume belongs to root. To open it would take a root container, or an fsGroup, which also changes the
user's own files. A memory file needs neither, but lasts only while a process holds it. So the supervisor holds it, and
the pool outlives each daemon.
"""

import logging
import os
from pathlib import Path

FILE_NAME = "pool"

_SMALLEST_HUGE_PAGE = 2 << 20


def kernel_folder_of(huge_page: int) -> Path:
    """Where the kernel counts the hugepages of one size."""
    return Path(f"/sys/kernel/mm/hugepages/hugepages-{huge_page >> 10}kB")


def huge_page_of(disk: os.statvfs_result) -> int:
    """Return the size of a file system's pages if they are hugepages, or else 0."""
    return disk.f_bsize if disk.f_bsize >= _SMALLEST_HUGE_PAGE and kernel_folder_of(disk.f_bsize).exists() else 0


def memory_file_in_place_of(folder: str) -> int | None:
    """Return an empty file with the folder's size of hugepages, or None if the pool belongs in the folder itself.

    A folder that can be used comes first, since a file in it outlives the supervisor too.
    """
    if os.access(folder, os.W_OK) or os.access(os.path.join(folder, FILE_NAME), os.W_OK):
        return None
    try:
        page = huge_page_of(os.statvfs(folder))
        if not page:
            return None
        fd = os.memfd_create("kvpool", os.MFD_CLOEXEC | os.MFD_HUGETLB | (page.bit_length() - 1) << os.MFD_HUGE_SHIFT)
    except OSError:
        return None  # the daemon creates the folder, or says why it cannot use it
    logging.info("%s is closed to this user, so the pool's hugepages are in a memory file.", folder)
    return fd
