"""A sidecar's memory beside its pool. The operator sets and checks limits by the figures that the sidecar goes by."""

DAEMON_BYTES = 160 << 20  # the supervisor, the daemon and the NIXL agent. With no more, a sidecar allocates no pool.
USUAL_PROCESS_BYTES = 384 << 20  # what they are given, since they take 200 MB
DISK_BUFFER_BYTES = 64 << 20  # for the disk's reads and writes
DISK_INDEX_BYTES = 50  # for each block on the disk


def memory_beside_pool(size: int, for_processes: int = USUAL_PROCESS_BYTES) -> int:
    # Both processes' page tables, and the index. That takes about 60 bytes a block, and twice as much during a
    # hand-over, which fits with blocks of 32 KiB or more.
    return for_processes + size // 128


def memory_for_disk(disk_size: int) -> int:
    # The index fits with blocks of 200 KiB or more. With smaller ones, a sidecar uses less of its disk, and says so.
    return DISK_BUFFER_BYTES + disk_size // 4096
