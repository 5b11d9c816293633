"""What the metaserver says that more or less memory, or disk, would do."""

from kvpool_common.api.model import Model


class SizingPoint(Model):
    memory_factor: float
    hit_rate: float | None


class DiskPoint(Model):
    disk_factor: float
    hit_rate: float | None


class Sizing(Model):
    """Of the requests in the last five minutes. The hit rates are null if there were none."""

    points: list[SizingPoint]  # for one LRU cache with that multiple of all pods' memory, and their disks as they are
    disk_points: list[DiskPoint] = []  # with that multiple of the disks, if there are any
    new_disk_points: list[SizingPoint] = []  # if there are none: with disks of that multiple of the memory
    ceiling: float | None = None  # with unlimited memory
    measured_hit_rate: float | None = None
    keeper_hit_rate: float | None = None  # also null unless that policy would gain
    blocks: int = 0  # that were asked for
    disk_write_rate: float = 0.0  # in bytes a second, over all disks
    drive_writes_per_day: float = 0.0  # of all disks together
    busiest_drive_writes_per_day: float = 0.0
    write_rate_costs_hits: bool = False
    summary: str
