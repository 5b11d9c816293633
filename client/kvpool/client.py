"""The public client: checks its arguments, and copies between the caller's buffer and the pool."""

import operator
import os
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from kvpool.copy import copy_rows
from kvpool.protocol import deadlines
from kvpool.protocol.keys import KEY_BYTES, MAX_KEYS, KeyMaker, Keys
from kvpool.protocol.layout import Bytes
from kvpool.protocol.messages import Identity
from kvpool.session.mapping import Grant
from kvpool.session.session import Session
from kvpool.session.signals import clean_up

if TYPE_CHECKING:
    from typing_extensions import Buffer

_MAX_FINGERPRINT = 4096


class Client:
    """What `kvpool.connect` returns. Threads may share it.

    `hashes` are distinct `bytes` of one length, 16 or more, head of the prefix first.
    """

    def __init__(self, socket_path: str | os.PathLike[str], *, fingerprint: str, block_bytes: int) -> None:
        if not isinstance(fingerprint, str):
            raise TypeError(f"fingerprint must be a str, not {type(fingerprint).__name__}.")
        if not 0 < len(fingerprint.encode()) <= _MAX_FINGERPRINT:
            raise ValueError(f"fingerprint must have 1 to {_MAX_FINGERPRINT} bytes that name the model and layout.")
        if isinstance(block_bytes, bool) or not hasattr(block_bytes, "__index__"):
            raise TypeError(f"block_bytes must be an int, not {type(block_bytes).__name__}.")
        self._block_bytes = operator.index(block_bytes)
        if not 0 < self._block_bytes < 1 << 63:
            raise ValueError(f"block_bytes must be a positive number of bytes, not {block_bytes}.")
        self._closed = False
        self._key_maker = KeyMaker(fingerprint, self._block_bytes)
        self._session = Session(
            os.fsdecode(socket_path),
            engine=uuid.uuid4().hex,
            identity=Identity(fingerprint, self._block_bytes),
            deadline=deadlines.REMOTE_CALL,
        )
        if refusal := self._session.attachment.refusal:
            self.close()
            raise ValueError(refusal)

    def save(self, hashes: Sequence[bytes], data: "Buffer") -> int:
        """Return how many leading blocks are now in the local pool."""
        keys = self._keys(hashes)
        rows = self._rows(data, len(keys), name="data")
        lease = self._session.new_lease()
        try:
            return self._write(lease, keys, rows)
        except BaseException:  # such as Ctrl-C
            clean_up(lambda: self._session.abandon_write(lease))
            raise

    def load(self, hashes: Sequence[bytes], out: "Buffer") -> int:
        """Return how many leading blocks were written to `out`, from the local pool or from peers."""
        keys = self._keys(hashes)
        rows = self._rows(out, len(keys), name="out")
        if not rows.flags.writeable:
            raise TypeError("out is read-only. Pass a writable buffer, such as a bytearray or a numpy array.")
        lease = self._session.new_lease()
        try:
            loaded = self._read(lease, keys, rows)
        except BaseException:
            clean_up(lambda: self._session.abandon_read(lease))
            raise
        if loaded < len(keys):
            self._session.add_stats(misses=len(keys) - loaded)
        return loaded

    def demote(self, hashes: Sequence[bytes]) -> None:
        """Say that another node has these blocks, so that the `two-class` policy evicts them first."""
        self._session.demote(self._keys(hashes))
        self._session.barrier()

    def close(self) -> None:
        self._closed = True
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, lease: int, keys: Keys, rows: Bytes) -> int:
        grant = self._session.reserve(keys, lease=lease)
        if grant is None:
            return 0
        blocks = self._blocks(grant)
        if blocks is None:
            self._session.abort(grant)
            return 0
        copy_rows(blocks, grant.slots, rows, grant.new)
        return self._session.commit(grant)

    def _read(self, lease: int, keys: Keys, rows: Bytes) -> int:
        """Copy what has arrived from peers while the rest is on its way."""
        fetching, written, loaded = self._session.fetch(keys, lease=lease, in_parts=True, is_prompt=True), 0, 0
        copied: list[Grant] = []
        for part in fetching.parts():
            if (blocks := self._blocks(part)) is None:
                break
            copy_rows(rows, np.arange(written, written + part.count), blocks, part.slots)
            copied.append(part)
            written += part.count
        if grant := fetching.result():
            granted_at = time.monotonic()
            if (blocks := self._blocks(grant)) is not None:
                start = written if grant.begins_with(copied) else 0
                copy_rows(rows, np.arange(start, grant.count), blocks, grant.slots[start:])
                written = max(written, grant.count)
                if self._blocks(grant) is not None:  # or else the lease ran out, and a slot went to another block
                    loaded = grant.count
            self._session.release(grant, hit=loaded > 0, seconds=time.monotonic() - granted_at)
        if loaded < written:
            rows[loaded:written] = 0
        return loaded

    def _blocks(self, grant: Grant) -> Bytes | None:
        mapping = self._session.attachment.mapping
        return mapping.blocks(grant) if mapping else None

    def _keys(self, hashes: Sequence[bytes]) -> Keys:
        if self._closed:
            raise ValueError("This pool is closed. Call kvpool.connect again.")
        if refusal := self._session.attachment.refusal:
            raise ValueError(refusal)
        if isinstance(hashes, str | bytes) or not isinstance(hashes, Sequence) or set(map(type, hashes)) - {bytes}:
            raise TypeError("hashes must be a sequence of bytes objects, one for each block.")
        if len(hashes) > MAX_KEYS:
            raise ValueError(f"The call names {len(hashes)} blocks and the limit is {MAX_KEYS}. Split it.")
        lengths = set(map(len, hashes))
        if len(lengths) > 1 or min(lengths, default=KEY_BYTES) < KEY_BYTES:
            raise ValueError(f"hashes must have one length, {KEY_BYTES} bytes or more; found {sorted(lengths)[:5]}.")
        if len(set(hashes)) < len(hashes):
            raise ValueError("hashes must be distinct: each names a prefix, so none can occur twice.")
        return self._key_maker.derive_each(hashes)

    def _rows(self, buffer: "Buffer", count: int, *, name: str) -> Bytes:
        view = memoryview(buffer)
        if not view.c_contiguous:
            raise ValueError(f"{name} must be contiguous. Use numpy.ascontiguousarray.")
        if view.nbytes != count * self._block_bytes:
            raise ValueError(
                f"{name} has {view.nbytes} bytes, but {count} blocks of {self._block_bytes} bytes "
                f"take {count * self._block_bytes}."
            )
        return np.frombuffer(view, np.uint8).reshape(count, self._block_bytes)
