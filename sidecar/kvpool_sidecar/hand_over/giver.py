"""Offer a leaving pool's last copies to takers, until all are safe or time is up. The caller supplies all I/O.

A retained block that a taker holds already does not move. That copy adopts its class and age before anything else is
offered, or it would be the first to make room, however new it is.

One pass is not enough. A taker may still evict a copy on which the giver had counted, or may die. So after a pass that
changed anything, the giver asks the directory again.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol

import numpy as np

from kvpool.protocol.keys import Indices, Keys, Mask
from kvpool_common.api.hand_over import Loss
from kvpool_sidecar.cache.offers import MAX_OFFER_BLOCKS, Offer, Room
from kvpool_sidecar.hand_over.plan import Plan, Taker

_PASSES = 3
_KEYS_PER_QUERY = 1 << 14

# A taker's own load may have to share the link with one piece, so a piece is as large as can move in this time.
_PIECE_SECONDS = 0.1
_SMALLEST_PIECE_BYTES, _FIRST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 1 << 20, 4 << 20, 64 << 20


class Taken(NamedTuple):
    held: Mask  # which of the offered blocks the taker has now
    moved: int  # how many of those it has just fetched
    room: Room
    waited_seconds: float = 0.0  # for its own loads and for other givers


class Others(Protocol[Taker]):
    """The rest of the fleet. A method returns None if whoever it asks does not answer."""

    def rooms(self) -> dict[Taker, Room] | None:
        """Once this has returned, the directory knows what these takers hold."""

    def last_copies(self, keys: Keys) -> Mask | None:
        """Say which keys the giver still has, and no pod that stays."""

    def adopt(self, taker: Taker, blocks: Offer) -> Taken | None:
        """No block moves."""

    def offer(self, taker: Taker, blocks: Offer) -> Taken | None: ...


def find_last_copies(others: Others[Taker], keys: Keys) -> Mask | None:
    last = np.empty(len(keys), bool)
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        batch = slice(start, start + _KEYS_PER_QUERY)
        if (found := others.last_copies(keys[batch])) is None:
            return None
        last[batch] = found
    return last


class Giver(Generic[Taker]):
    """Any thread may read its attributes. `handed_over` and `left` are in blocks."""

    def __init__(
        self,
        inventory: Callable[[], Offer],
        others: Others[Taker],
        *,
        block_bytes: int,
        seconds_left: Callable[[], float] = lambda: math.inf,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.handed_over = self.left = 0
        self.seconds = 0.0  # spent on pieces
        self.cause = Loss.NO_TIME  # of what is left
        self._inventory, self._others, self._block_bytes = inventory, others, block_bytes
        self._seconds_left, self._clock = seconds_left, clock
        self._piece_bytes: float = _FIRST_PIECE_BYTES
        self.a_taker_failed = self._has_surveyed = self._has_passed_classes_on = False

    @property
    def seconds_needed(self) -> float | None:
        """For what is left, at the speed so far."""
        return self.left * self.seconds / self.handed_over if self.handed_over else None

    def run(self) -> None:
        """It may be run again, for takers that have appeared since."""
        for passes_left in reversed(range(_PASSES + 1)):
            if (survey := self._survey()) is None:
                return
            blocks, rooms = survey
            if not (self.left and passes_left and self._give(blocks, rooms)):
                return

    def _survey(self) -> tuple[Offer, dict[Taker, Room]] | None:
        """Find the last copies, and who might take them."""
        blocks = self._inventory()
        if not self._has_surveyed or not len(blocks.keys):
            self.left, self._has_surveyed = len(blocks.keys), True
        if not len(blocks.keys):
            return None
        if (rooms := self._others.rooms()) is None or (last := find_last_copies(self._others, blocks.keys)) is None:
            self.cause = Loss.NO_DIRECTORY
            return None
        self.left = int(np.count_nonzero(last))
        if not self._has_passed_classes_on:
            self._has_passed_classes_on = True
            self._pass_classes_on(blocks, np.flatnonzero(blocks.retained & ~last), rooms)
        blocks = blocks.part(last)
        is_unreachable = self.a_taker_failed and any(room.fits(blocks).any() for room in rooms.values())
        self.cause = Loss.NO_ROOM if rooms and not is_unreachable else Loss.NO_TAKER
        return blocks, rooms

    def _pass_classes_on(self, blocks: Offer, positions: Indices, rooms: dict[Taker, Room]) -> None:
        """Each of these blocks is adopted once, so that its other copies stay spare."""
        for start in range(0, len(positions), MAX_OFFER_BLOCKS):
            waiting = blocks.part(positions[start : start + MAX_OFFER_BLOCKS])
            for taker in [each for each, room in rooms.items() if room.free < room.capacity]:
                if not len(waiting.keys) or self._seconds_left() <= 0:
                    break
                if taken := self._others.adopt(taker, waiting):
                    rooms[taker], waiting = taken.room, waiting.part(~taken.held)
                else:
                    del rooms[taker]
                    self.a_taker_failed = True

    def _give(self, blocks: Offer, rooms: dict[Taker, Room]) -> bool:
        """Return whether another survey is called for."""
        plan, offered, directory_answers = Plan(blocks, rooms), False, True
        while piece := plan.next_piece(min(MAX_OFFER_BLOCKS, max(1, int(self._piece_bytes) // self._block_bytes))):
            self.cause = Loss.NO_TIME  # if it is cut off now
            if self._seconds_left() <= 0:
                return False
            (taker, positions), started = piece, self._clock()
            # Another leaving pod may have handed the same blocks over since the survey.
            last = self._others.last_copies(blocks.keys[positions]) if directory_answers else None
            if last is None:
                directory_answers, last = False, np.ones(len(positions), bool)
            safe, offered = ~last, True
            if last.any():
                safe[last] = self._offer(plan, taker, blocks.part(positions[last]))
            plan.settle(positions[safe])
            self.left -= int(np.count_nonzero(safe))
            self.seconds += self._clock() - started
        return offered and self._seconds_left() > 0

    def _offer(self, plan: Plan[Taker], taker: Taker, blocks: Offer) -> Mask:
        started = self._clock()
        del plan.rooms[taker]
        taken = self._others.offer(taker, blocks)
        # One that takes nothing, though it has room, could not read. It would be offered the same piece for ever.
        if taken is None or (not taken.held.any() and taken.room.fits(blocks)[0]):
            self.a_taker_failed = True
            self._piece_bytes = _SMALLEST_PIECE_BYTES  # the link may be too slow for more
            return np.zeros(len(blocks.keys), bool)
        self.handed_over += taken.moved
        plan.rooms[taker] = taken.room
        if taken.moved:
            seconds = max(1e-6, self._clock() - started - taken.waited_seconds)
            ideal = taken.moved * self._block_bytes * _PIECE_SECONDS / seconds
            gradual = np.clip(ideal, self._piece_bytes / 2, self._piece_bytes * 4)
            self._piece_bytes = float(np.clip(gradual, _SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES))
        return taken.held
