"""The sample of its engines' calls that a sidecar sends for the sizing curve.

A block is sampled at level L if the last L bits of its hash are 0. So all sidecars sample the same blocks, one in 2^L,
and each level's sample is a part of those below.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import MAX_KEYS, Mask
from kvpool_common.api.proto import directory_pb2 as pb

Hashes = NDArray[np.uint64]  # the first halves of keys

MAX_LEVEL = 20
MAX_LOGGED_KEYS = 1 << 17  # a sidecar leaves out the calls that come after so many in one sample

# A lookup has `asked` for blocks, and the pool has `found` the first of them. A save asks for none.
CALL = np.dtype([("at", "<f8"), ("asked", "<u4"), ("found", "<u4"), ("sampled", "<u4"), ("sampled_found", "<u4")])


class Uses(NamedTuple):
    calls: NDArray[np.void]  # of `CALL`
    hashes: Hashes  # `sampled` for each call in turn, head first
    level: int

    def at_level(self, level: int) -> "Uses":
        """Return the part that is sampled at this level or, if that is higher, its own."""
        if level <= self.level:
            return self
        kept = is_sampled(self.hashes, level).nonzero()[0]
        calls, starts = self.calls.copy(), self.starts()
        kept_before = kept.searchsorted(starts)
        for count in ("sampled", "sampled_found"):
            calls[count] = kept.searchsorted(starts + calls[count]) - kept_before
        return Uses(calls, self.hashes[kept], level)

    def starts(self) -> NDArray[np.int64]:
        """Return where each call's hashes begin."""
        counts = self.calls["sampled"].astype(np.int64)
        starts: NDArray[np.int64] = counts.cumsum() - counts
        return starts


def is_sampled(hashes: Hashes, level: int | NDArray[np.uint8]) -> Mask:
    sampled: Mask = hashes & ((np.uint64(1) << level) - np.uint64(1)) == 0
    return sampled


def pack_uses(uses: Uses, *, now: float) -> pb.Uses:
    return pb.Uses(calls=uses.calls.tobytes(), hashes=uses.hashes.tobytes(), level=uses.level, sent_at=now)


def unpack_uses(packed: pb.Uses) -> Uses:
    """Raises ValueError."""
    calls, hashes = np.frombuffer(packed.calls, CALL), np.frombuffer(packed.hashes, "<u8")
    overstated = (calls["found"] > calls["asked"]) | (calls["sampled_found"] > calls["sampled"])
    is_timed = np.isfinite(calls["at"] - packed.sent_at).all() and len(calls)
    is_bounded = packed.level <= MAX_LEVEL and len(hashes) + len(calls) <= MAX_LOGGED_KEYS + MAX_KEYS + 1
    if not (is_timed and is_bounded) or overstated.any() or calls["sampled"].sum() != len(hashes):
        raise ValueError("A sample of uses is malformed.")
    return Uses(calls, hashes, packed.level)
