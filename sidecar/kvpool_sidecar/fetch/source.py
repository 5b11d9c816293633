"""What the fetcher needs of a place that has blocks: find them, and read them into slots of this pool."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import Indices, Keys
from kvpool.protocol.layout import Header, SlotIds
from kvpool_common.api.reports import OwnerMasks
from kvpool_sidecar.cache.block_pool import Origin


class Destination(NamedTuple):
    positions: Indices  # among the piece's keys, of those that this pool lacks and has room for
    slots: SlotIds


class Piece(NamedTuple):
    """Some keys of a chain, to be read from one owner.

    A listed block may be gone. So the source first learns how many leading keys it really has, and then calls `reserve`
    once with that number: no block is evicted for one that never comes.
    """

    keys: Keys
    header: Header  # of this pool
    reserve: Callable[[int], Destination]
    seconds: float  # for its bytes to arrive


class Locations(Protocol):
    """Where one batch of keys can be had. Owners are numbered, and the numbers hold for this object alone."""

    @property
    def masks(self) -> OwnerMasks:
        """A row for each key."""

    @property
    def peer_disks(self) -> NDArray[np.uint64]:
        """A row that has the owners which are peers' disks."""

    def origin(self, owner: int) -> Origin: ...

    def identity(self, owner: int) -> Hashable:
        """Names the owner across batches."""

    def is_usable(self, owner: int) -> bool:
        """It may have failed since it was located."""

    def read(self, owner: int, piece: Piece) -> Future[bool]:
        """Wait for the piece for at most its seconds.

        The future ends once nothing more can be written to the reserved slots, which may be after this has returned.
        Its result is True only if they are proven to hold the keys' bytes.
        """

    def refresh(self, owner: int, keys: Keys, header: Header) -> None:
        """Have the owner count the keys as one chain that was just used. Never waits.

        Read in pieces, a chain's tail is more recent than its head, and would outlast it to no use.
        """


class BlockSource(Protocol):
    def locate(self, keys: Keys) -> Locations | None:
        """Return None if that cannot be learned in time."""
