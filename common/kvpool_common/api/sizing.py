"""What the metaserver says that more or less memory would do."""

from kvpool_common.api.model import Model


class SizingPoint(Model):
    memory_factor: float
    hit_rate: float | None


class Sizing(Model):
    """Of the requests in the last five minutes. The rates are null if there were none."""

    points: list[SizingPoint]  # for one LRU cache with that multiple of all pods' memory
    ceiling: float | None = None  # with unlimited memory
    measured_hit_rate: float | None = None
    keeper_hit_rate: float | None = None  # also null unless that policy would gain
    blocks: int = 0  # that were asked for
    summary: str
