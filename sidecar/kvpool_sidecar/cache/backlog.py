"""A queue of arrays, from which rows are taken a bounded number at a time."""

from collections import deque
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Scalar = TypeVar("Scalar", bound=np.generic)


class Backlog(Generic[Scalar]):
    """Its length is in rows. `nothing` is an array of its kind with none."""

    def __init__(self, nothing: NDArray[Scalar]) -> None:
        self._nothing, self._rows = nothing, 0
        self._batches: deque[NDArray[Scalar]] = deque()

    def __len__(self) -> int:
        return self._rows

    @property
    def batches(self) -> int:
        return len(self._batches)

    def append(self, batch: NDArray[Scalar]) -> None:
        self._batches.append(batch)
        self._rows += len(batch)

    def clear(self) -> None:
        self._batches.clear()
        self._rows = 0

    def take(self, most: int) -> NDArray[Scalar]:
        taken, room = [], most
        while self._batches and room:
            batch = self._batches.popleft()
            if len(batch) > room:
                self._batches.appendleft(batch[room:])
            taken.append(batch[:room])
            room -= len(taken[-1])
        self._rows -= most - room
        if not taken:
            return self._nothing
        return np.concatenate(taken) if len(taken) > 1 else taken[0]
