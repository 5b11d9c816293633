"""Choose among the segments that no pod has. No I/O.

The orphans of one pod form a *family*, and are best kept together, since a prompt's blocks are spread over them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kvpool_sidecar.disk.segment import Segment


def families(orphans: Iterable[Segment], *, pool_id: int) -> list[list[Segment]]:
    """This pod's own comes first, after a restart. Families and their segments go by their last use, latest first."""
    by_owner: dict[int, list[Segment]] = defaultdict(list)
    for orphan in sorted(orphans, key=lambda each: (each.state.owner != pool_id, -each.state.used_at)):
        by_owner[orphan.state.owner].append(orphan)
    return list(by_owner.values())


def rows_to_keep(family: list[Segment], size: int) -> Iterator[int]:
    """Say for each segment. A family is larger than `size` only if that was lowered, so no pod could take it whole."""
    for segment in family:
        rows = segment.rows_within(size)
        size -= segment.geometry.offset_of(rows) if rows else 0
        yield rows
