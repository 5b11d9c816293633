"""Remember that a member's write rate has kept blocks from its disk, for as long as that can cost hits.

Such a block is missed only when it is asked for again. That can be until the disk would have dropped it anyway, which
is when it has written as many blocks as it holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_common.api.status import MemberStatus
from kvpool_metaserver.sizing.curve import WINDOW_SECONDS


class _Holding(NamedTuple):
    written: int  # the member's count, when it last held blocks back
    until: float


class HeldBack:
    def __init__(self) -> None:
        # By address and write rate, so that a member which comes back with another rate starts afresh.
        self._holdings: dict[tuple[str, float], _Holding] = {}

    @property
    def may_cost_hits(self) -> bool:
        return bool(self._holdings)

    def follow(self, members: Sequence[MemberStatus], *, now: float) -> None:
        earlier, self._holdings = self._holdings, {}
        for member in members:
            key, written = (member.address, member.disk.write_rate), member.stats.disk_written
            if member.disk.held_back:
                self._holdings[key] = _Holding(written, until=now + DAY_SECONDS)
            elif (holding := earlier.get(key)) and now < holding.until:
                if written - holding.written >= member.disk.capacity_blocks:
                    holding = holding._replace(until=min(holding.until, now + WINDOW_SECONDS))
                self._holdings[key] = holding
