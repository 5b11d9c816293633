"""The bytes of a segment file, format 1. No I/O. `docs/architecture.md` has the layout as a table.

A file has a header page, table pages and equal slots. All but the header's first fields is sealed with AES-256-GCM,
under a key that HKDF derives from the pool's token and those fields. A block is sealed together with its key and the
time of its write. So whatever else is found in a slot is a miss, and the table is a mere hint.
"""

import bisect
import os
import struct
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import PAGE_BYTES, Bytes, SlotIds

VERSION = 1
SEGMENTS = 64  # to a disk. A pod adopts, and a smaller disk gives up, about this share at a time.
MAX_BLOCK_BYTES = 2**31 - 1  # that the cipher takes at once

_MAGIC = b"KVPDISK\0"
_HEADER = struct.Struct("<8sQQQ32s")
_STATE = struct.Struct("<QQqqqq")
_NONCE_BYTES, _TAG_BYTES, _TIME_BYTES = 12, 16, 8
_TRAILER_BYTES = _TAG_BYTES + _NONCE_BYTES + _TIME_BYTES
_PAGE_CONTENT = PAGE_BYTES - _NONCE_BYTES - _TAG_BYTES
_LEAST_SEGMENT_ROWS = 8

RECORD = np.dtype([("key", "<u8", 2), ("used_at", "<i8")])  # a time of 0 marks an empty slot
PAGE_ROWS = _PAGE_CONTENT // RECORD.itemsize


class Damaged(Exception):
    pass


class Geometry(NamedTuple):
    block_bytes: int
    rows: int

    @classmethod
    def within(cls, size: int, block_bytes: int) -> "Geometry":
        """Return the largest file of at most `size` bytes, which may have no rows."""
        rows = range(1, size // block_bytes + 1)
        return cls(block_bytes, bisect.bisect_right(rows, size, key=lambda each: cls(block_bytes, each).file_bytes))

    @property
    def slot_bytes(self) -> int:
        """Direct I/O moves whole pages."""
        return -(-(self.block_bytes + _TRAILER_BYTES) // PAGE_BYTES) * PAGE_BYTES

    @property
    def file_bytes(self) -> int:
        return self.offset_of(self.rows)

    def offset_of(self, row: int) -> int:
        return (1 + pages_for(self.rows)) * PAGE_BYTES + row * self.slot_bytes


class State(NamedTuple):
    """What changes in a file's header. Times are nanoseconds since 1970."""

    owner: int  # the pool id of the pod that had it last
    rows: int  # that are in use. It has fewer than its table once it was cut to fit a smaller disk.
    void_before: int  # blocks that were written until then are from before a reset
    used_at: int  # the mean over its blocks
    debt: int  # its owner's bytes that the write rate had not made up for
    debt_at: int


def pages_for(rows: int) -> int:
    return -(-rows // PAGE_ROWS)


def usual_segment(size: int, block_bytes: int) -> Geometry:
    """Of a disk of `size` bytes."""
    return Geometry(block_bytes, max(_LEAST_SEGMENT_ROWS, Geometry.within(size // SEGMENTS, block_bytes).rows))


def rows_in(room: int, usual: Geometry) -> int:
    """Return how many blocks fit into new files of `room` bytes in all."""
    files, rest = divmod(max(0, room), usual.file_bytes)
    return files * usual.rows + Geometry.within(rest, usual.block_bytes).rows


def disk_size_for(rows: int, block_bytes: int) -> int:
    """Return a size of disk that holds so many blocks."""
    sizes = range(0, 2 * Geometry(block_bytes, rows).file_bytes, PAGE_BYTES)
    return sizes[bisect.bisect_left(sizes, rows, key=lambda size: rows_in(size, usual_segment(size, block_bytes)))]


class Secret:
    """All that is derived from one token. With no token it is the same everywhere, and guards against damage alone."""

    def __init__(self, token: str) -> None:
        self._token = b"kvpool disk " + token.encode()
        self.folder_name = f"kvpool-v{VERSION}-{self.derive(b'folder')[:8].hex()}"

    def label(self, fingerprint: str, block_bytes: int) -> str:
        """Names the files of one kind of blocks."""
        return self.derive(f"label {block_bytes} {fingerprint}".encode(errors="surrogatepass"))[:8].hex()

    def derive(self, purpose: bytes) -> bytes:
        return HKDF(SHA256(), 32, salt=None, info=purpose).derive(self._token)


class Seal:
    """One file's cipher. Each file has a key of its own, which keeps random nonces far from their limit of 2^32."""

    def __init__(self, secret: Secret, label: str, geometry: Geometry, *, salt: bytes | None = None) -> None:
        self.geometry = geometry
        self._header = _HEADER.pack(_MAGIC, VERSION, *geometry, salt or os.urandom(32))
        self._cipher = AESGCM(secret.derive(b"file " + label.encode() + self._header))

    @classmethod
    def from_header(cls, secret: Secret, label: str, page: bytes) -> tuple["Seal", State]:
        """Raises Damaged."""
        if len(page) < PAGE_BYTES:
            raise Damaged
        magic, version, block_bytes, rows, salt = _HEADER.unpack_from(page)
        if (magic, version) != (_MAGIC, VERSION):
            raise Damaged
        seal = cls(secret, label, Geometry(block_bytes, rows), salt=salt)
        sealed = page[_HEADER.size : _HEADER.size + _NONCE_BYTES + _STATE.size + _TAG_BYTES]
        return seal, State(*_STATE.unpack(seal._open(sealed, b"state")))

    def header(self, state: State) -> bytes:
        return (self._header + self._close(_STATE.pack(*state), b"state")).ljust(PAGE_BYTES, b"\0")

    def table_page(self, number: int, records: bytes) -> bytes:
        return self._close(records.ljust(_PAGE_CONTENT, b"\0"), b"table %d" % number)

    def records_in(self, number: int, page: bytes) -> bytes:
        """Raises Damaged. A page that was never written has empty records."""
        content = self._open(page, b"table %d" % number) if page != bytes(PAGE_BYTES) else page
        return content[: PAGE_ROWS * RECORD.itemsize]

    def encrypt(self, keys: Keys, blocks: Bytes, slots: SlotIds, into: Bytes, *, now: int) -> None:
        """Fill a row of `into` from each of the pool's `slots`."""
        end = self.geometry.block_bytes + _TAG_BYTES
        nonces = np.frombuffer(os.urandom(_NONCE_BYTES * len(keys)), np.uint8).reshape(-1, _NONCE_BYTES)
        into[:, end : end + _NONCE_BYTES] = nonces
        into[:, end + _NONCE_BYTES :][:, :_TIME_BYTES] = np.array([now], "<i8").view(np.uint8)
        for slot, nonce, context, sealed in zip(slots.tolist(), *self._parts(keys, into), strict=True):
            self._cipher.encrypt_into(nonce, blocks[slot], context, sealed)

    def decrypt(self, keys: Keys, rows: Bytes, blocks: Bytes, slots: SlotIds) -> Mask:
        """Say which `rows` were their keys' blocks. The slots of the others hold nonsense."""
        genuine = np.ones(len(keys), bool)
        for position, (nonce, context, sealed) in enumerate(zip(*self._parts(keys, rows), strict=True)):
            try:
                self._cipher.decrypt_into(nonce, sealed, context, blocks[slots[position]])
            except InvalidTag:
                genuine[position] = False
        return genuine

    def written_at(self, rows: Bytes) -> np.typing.NDArray[np.int64]:
        start = self.geometry.block_bytes + _TAG_BYTES + _NONCE_BYTES
        return rows[:, start : start + _TIME_BYTES].copy().view("<i8")[:, 0]

    def _parts(self, keys: Keys, rows: Bytes) -> tuple[Bytes, Bytes, Bytes]:
        """Return each row's nonce, what is authenticated beside it, and its ciphertext with the tag."""
        end = self.geometry.block_bytes + _TAG_BYTES
        contexts = np.column_stack([keys, self.written_at(rows).view("<u8")]).view(np.uint8)
        return rows[:, end : end + _NONCE_BYTES], contexts, rows[:, :end]

    def _close(self, content: bytes, context: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, context)

    def _open(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
        except InvalidTag:
            raise Damaged from None
