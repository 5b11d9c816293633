"""Derive the pool's 128-bit keys from an engine's block hashes.

A batch of keys is an (n, 2) array of uint64, and travels as its bytes. The derivation is part of the pool file's
format: changing it turns every stored block into a miss.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Indices = NDArray[np.intp]  # positions in a batch
Mask = NDArray[np.bool_]

KEY_BYTES = 16
MAX_KEYS = 1 << 18  # per call: 4 million tokens in blocks of 16
NO_KEYS: Keys = np.empty((0, 2), np.uint64)

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


class KeyMaker:
    """Four multiply-shift hashes of 32 bits each, seeded by the fingerprint.

    Two different inputs collide with probability 2^-128 over the choice of seed. That is not cryptographic, and need
    not be: whoever can choose block hashes can write to the pool anyway.
    """

    def __init__(self, fingerprint: str, block_bytes: int) -> None:
        self._fingerprint, self._block_bytes = fingerprint, block_bytes
        self._seed = f"{block_bytes}/{fingerprint}".encode(errors="surrogatepass")
        self._factors: dict[int, NDArray[np.uint64]] = {}

    def within(self, scope: str) -> "KeyMaker":
        """Return a maker whose keys are apart from this one's, and from those of any other scope."""
        return KeyMaker(f"{self._fingerprint}/{scope}", self._block_bytes)

    def derive(self, packed: bytes, hash_bytes: int) -> Keys:
        """Return the keys of hashes of `hash_bytes` each, laid end to end in `packed`."""
        hashes = np.frombuffer(packed, np.uint8).reshape(-1, hash_bytes)
        if hash_bytes % 4:
            hashes = np.pad(hashes, ((0, 0), (0, -hash_bytes % 4)))
        factors = self._factors_for(hash_bytes)
        sums = hashes.view("<u4").astype(np.uint64) @ factors[1:]
        sums += factors[0]
        keys: Keys = (sums >> _HALF).astype("<u4").view("<u8")
        # Counters as hashes would give keys in arithmetic progression. This spreads them, and is reversible.
        keys *= _ODD
        keys ^= keys >> _HALF
        return keys

    def derive_each(self, hashes: Sequence[bytes]) -> Keys:
        """Return the keys of `hashes`, which all have one length."""
        return self.derive(b"".join(hashes), len(hashes[0])) if hashes else NO_KEYS

    def _factors_for(self, hash_bytes: int) -> NDArray[np.uint64]:
        if hash_bytes not in self._factors:
            rows = 1 + -(-hash_bytes // 4)
            stream = hashlib.shake_256(b"%d/%b" % (hash_bytes, self._seed)).digest(rows * 32)
            self._factors[hash_bytes] = np.frombuffer(stream, "<u8").reshape(rows, 4)
        return self._factors[hash_bytes]


def unpack_keys(packed: bytes) -> Keys:
    count, rest = divmod(len(packed), KEY_BYTES)
    if rest:
        raise ValueError(f"Keys have {KEY_BYTES} bytes each, but the call carries {len(packed)} bytes.")
    if count > MAX_KEYS:
        raise ValueError(f"The call names {count} blocks and the limit is {MAX_KEYS}. Split it.")
    return np.frombuffer(packed, "<u8").reshape(count, 2)


def unpack_distinct_keys(packed: bytes) -> Keys:
    keys = unpack_keys(packed)
    if distinct(keys) is not keys:
        raise ValueError("A call names a block twice.")
    return keys


def distinct(keys: Keys) -> Keys:
    """Return `keys` without repeats, in order. Where there are none, that is the same object."""
    first_words = keys[:, 0].copy()
    first_words.sort()
    if not np.count_nonzero(first_words[1:] == first_words[:-1]):
        return keys
    firsts = np.unique(keys, axis=0, return_index=True)[1]
    return keys if len(firsts) == len(keys) else keys[np.sort(firsts)]


def leading(mask: Mask) -> int:
    """Count the true entries before the first false one."""
    first_false = mask.tobytes().find(0)
    return len(mask) if first_false < 0 else first_false


def runs(first: Indices, second: Indices) -> tuple[Indices, Indices, Indices]:
    """Split pairs of rows into runs in which both count up by one. Return both starts and the length of each run."""
    edges = np.ones(len(first) + 1, bool)
    edges[1:-1] = (first[1:] - first[:-1] != 1) | (second[1:] - second[:-1] != 1)
    bounds = edges.nonzero()[0]
    starts = bounds[:-1]
    return first[starts], second[starts], bounds[1:] - starts
