"""The lookups of the last five minutes among members that share blocks, and the rate at which to sample them."""

from collections import deque

from kvpool_common.api.uses import MAX_LEVEL, Uses
from kvpool_metaserver.sizing import backlog, stack
from kvpool_metaserver.sizing.capacity import Capacity
from kvpool_metaserver.sizing.tally import Tally, count

WINDOW_SECONDS = 300
LATE_SECONDS = 3.0  # for which a use waits for earlier ones from other sidecars

_MOST_UNSETTLED = 1 << 18
_SAMPLES_PER_SECOND = 10_000  # the level rises to keep to this
_FEWEST_SAMPLES = stack.EXACT_DEPTH // 2  # but leaves so many for the blocks of a full pool's memory


class Curve:
    def __init__(self, *, now: float) -> None:
        self.level = 0  # at which the sidecars should sample
        self._stack = stack.EMPTY
        self._unsettled = backlog.NO_USES
        self._tallies: deque[tuple[float, Tally]] = deque()  # each with the time of its last call
        self._settled_at = now
        self._reset_at: float | None = None

    def note_reset(self, at: float) -> None:
        """No amount of memory keeps a block through a reset."""
        self._reset_at = at

    def settle(self, arrived: list[Uses], *, capacity: Capacity, now: float) -> None:
        """Take in the uses that no earlier one can precede any more."""
        blocks = sum(len(uses.hashes) << uses.level for uses in arrived)
        self.level = _level_for(blocks / max(1.0, now - self._settled_at), capacity.memory)
        uses = backlog.merge([self._unsettled, *arrived])
        settled, self._unsettled = backlog.split(uses, at=now - LATE_SECONDS, most_later=_MOST_UNSETTLED)
        reset_at = None
        if self._reset_at is not None and self._reset_at <= now - LATE_SECONDS:
            reset_at, self._reset_at = self._reset_at, None
        tallies, self._stack = _play(self._stack, settled, capacity.total, reset_at)
        self._tallies.extend((float(settled.calls["at"][-1]), tally) for tally in tallies)
        while self._tallies and self._tallies[0][0] < now - WINDOW_SECONDS:
            self._tallies.popleft()
        self._settled_at = now

    def tallies(self, *, capacity: Capacity) -> list[Tally]:
        """As of the last `settle`, with the uses that it has kept back."""
        latest, _ = _play(self._stack, self._unsettled, capacity.total, self._reset_at)
        return [tally for _, tally in self._tallies] + latest


def _level_for(blocks_per_second: float, capacity: int) -> int:
    wanted = int(blocks_per_second // _SAMPLES_PER_SECOND).bit_length()
    return min(wanted, (capacity // _FEWEST_SAMPLES >> 1).bit_length(), MAX_LEVEL)


def _play(blocks: stack.Stack, uses: Uses, capacity: float, reset_at: float | None) -> tuple[list[Tally], stack.Stack]:
    if reset_at is not None:
        before, after = backlog.split(uses, at=reset_at)
        (earlier, _), (later, blocks) = _play(blocks, before, capacity, None), _play(stack.EMPTY, after, capacity, None)
        return earlier + later, blocks
    if not len(uses.calls):
        return [], blocks
    tally, blocks = count(blocks, uses, capacity=capacity)
    return [tally], blocks
