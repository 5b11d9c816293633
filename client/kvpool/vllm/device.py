"""Copy KV pages between an engine's tensors and the pool's slots. Needs torch and numpy alone.

A block's pages lie scattered over the layers, and a slot holds them end to end. On a CPU numpy moves them directly.
On a GPU many small transfers are slow, so one kernel gathers the pages into a staging buffer, and few large copies
move that. Every call returns when its bytes are in place, so callers run it on a thread of their own.
"""

import logging
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from kvpool._copy import runs
from kvpool._keys import Indices
from kvpool._layout import Bytes
from kvpool._mapping import Mapping

PIECE_BYTES = 1 << 30  # of the pool, pinned at once
STAGING_BYTES = 64 << 20

_HOST_REGISTER_PORTABLE = 1
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}

logger = logging.getLogger("vllm.kvpool")


class Pages:
    """The pages of one cache group on one rank: per layer, a (blocks, page bytes) tensor of one-byte elements.

    In a slot, each page is cut into `stripes` equal stripes, which are ordered by stripe and then by layer.
    """

    def __init__(self, layers: Sequence[torch.Tensor], stripes: int = 1) -> None:
        self.stripes = stripes
        self.width = sum(layer.shape[1] for layer in layers)
        # Wide elements make fast kernels.
        sizes = [size for t in layers for size in (t.shape[1] // stripes, t.stride(0), t.storage_offset())]
        self.word = math.gcd(8, *sizes)
        self.slabs = [self._slab(run) for run in _evenly_spaced(layers)]

    def paired_with(self, rows: Any) -> Iterator[tuple[torch.Tensor, Any]]:
        """Pair each slab with its part of `rows`, an array or tensor of one block's words per row, in equal shapes."""
        by_stripe, start = rows.reshape(len(rows), self.stripes, -1), 0
        for slab in self.slabs:
            end = start + slab.shape[2] * slab.shape[3]
            yield slab, by_stripe[:, :, start:end].reshape(len(rows), *slab.shape[1:])
            start = end

    def _slab(self, layers: Sequence[torch.Tensor]) -> torch.Tensor:
        """View evenly spaced layers as one (blocks, stripes, layers, words) tensor, which one kernel can serve."""
        first, word = layers[0], self.word
        stripe = first.shape[1] // self.stripes // word
        spacing = (layers[1].storage_offset() - first.storage_offset()) // word if len(layers) > 1 else stripe
        return torch.empty(0, dtype=_WORDS[word], device=first.device).set_(
            first.untyped_storage(),
            first.storage_offset() // word,
            (len(first), self.stripes, len(layers), stripe),
            (first.stride(0) // word, stripe, spacing, 1),
        )


class Move(NamedTuple):
    """Block `blocks[i]` of `pages` corresponds to the bytes of slot `slots[i]` from `offset` on."""

    pages: Pages
    blocks: Indices
    slots: Indices
    offset: int = 0


class DirectCopier:
    """For pages in host memory. `pool` is the (slots, slot bytes) array."""

    def mark(self) -> object:
        """Call this on the engine's thread. A copy that is given the result follows all work queued there so far."""
        return None

    def save(self, pool: Bytes, moves: Sequence[Move], after: object) -> None:
        for pages, slots in self._pairs(pool, moves):
            slots[...] = pages

    def load(self, pool: Bytes, moves: Sequence[Move], after: object) -> None:
        for pages, slots in self._pairs(pool, moves):
            pages[...] = slots

    def zero(self, moves: Sequence[Move], after: object) -> None:
        for move in moves:
            for slab in move.pages.slabs:
                slab.numpy()[move.blocks] = 0

    def _pairs(self, pool: Bytes, moves: Sequence[Move]) -> Iterator[tuple[Any, Any]]:
        for pages, blocks, slots, offset in moves:
            stretches = np.column_stack(runs(blocks, slots)).tolist()
            for slab, rows in pages.paired_with(pool[:, offset : offset + pages.width].view(f"i{pages.word}")):
                array = slab.numpy()
                for block, slot, length in stretches:
                    yield array[block : block + length], rows[slot : slot + length]


class StagedCopier:
    """For pages on a GPU, with the methods of DirectCopier. It has a stream and a buffer, and serves one thread."""

    def __init__(
        self, device: torch.device, widest: int, *, staging_bytes: int = STAGING_BYTES, piece_bytes: int = PIECE_BYTES
    ) -> None:
        self._device, self._piece_bytes = device, piece_bytes
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream(device)
        self._staging = torch.empty(max(widest, staging_bytes), dtype=torch.uint8, device=device)

    def mark(self) -> object:
        return self._api.current_stream(self._device).record_event()

    def save(self, pool: Bytes, moves: Sequence[Move], after: object) -> None:
        with self._on_side_stream(after):
            for pages, blocks, rows, copies in self._batches(pool, moves):
                for slab, staged in pages.paired_with(rows):
                    torch.index_select(slab, 0, blocks, out=staged)
                for host, staged in copies:
                    host.copy_(staged, non_blocking=True)

    def load(self, pool: Bytes, moves: Sequence[Move], after: object) -> None:
        with self._on_side_stream(after):
            for pages, blocks, rows, copies in self._batches(pool, moves):
                for host, staged in copies:
                    staged.copy_(host, non_blocking=True)
                for slab, staged in pages.paired_with(rows):
                    slab.index_copy_(0, blocks, staged)

    def zero(self, moves: Sequence[Move], after: object) -> None:
        with self._on_side_stream(after):
            for move in moves:
                blocks = torch.tensor(move.blocks, device=self._device)
                for slab in move.pages.slabs:
                    slab.index_fill_(0, blocks, 0)

    @contextmanager
    def _on_side_stream(self, after: object) -> Iterator[None]:
        self._api.set_device(self._device)  # a new thread starts on device 0
        with torch.inference_mode(), self._api.stream(self._stream):
            self._stream.wait_event(after)
            try:
                yield
            finally:
                # Also after an error: no copy may be under way once its lease ends.
                if self._device.type == "cuda":
                    done = torch.cuda.Event(blocking=True)  # waiting for the stream itself would spin on a core
                    done.record(self._stream)
                    done.synchronize()

    def _batches(
        self, pool: Bytes, moves: Sequence[Move]
    ) -> Iterator[tuple[Pages, torch.Tensor, torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]]]:
        """Fill the buffer again and again. The stream runs in order, so a batch cannot overtake the one before."""
        host = torch.from_numpy(pool.reshape(-1))
        for pages, blocks, slots, offset in moves:
            order = np.argsort(slots)
            on_device = torch.tensor(blocks[order], device=self._device)
            addresses = pool.ctypes.data + slots[order] * pool.shape[1] + offset
            step = len(self._staging) // pages.width
            for first in range(0, len(order), step):
                batch = addresses[first : first + step]
                staged, copies, done = self._staging[: len(batch) * pages.width], [], 0
                for address, size in extents(batch, pages.width, self._piece_bytes):
                    start = address - pool.ctypes.data
                    copies.append((host[start : start + size], staged[done : done + size]))
                    done += size
                rows = staged.view(_WORDS[pages.word]).view(len(batch), -1)
                yield pages, on_device[first : first + step], rows, copies


Copier = DirectCopier | StagedCopier


def copier_for(device: torch.device, widest: int) -> Copier:
    return DirectCopier() if device.type == "cpu" else StagedCopier(device, widest)


def extents(addresses: Indices, width: int, piece_bytes: int) -> Iterator[tuple[int, int]]:
    """Cover `width` bytes at each address, in order, with the fewest (address, size) that each lie within a piece.

    CUDA refuses a copy that spans two separately pinned pieces. Pieces start at multiples of `piece_bytes`.
    """
    breaks = np.flatnonzero(np.diff(addresses) != width) + 1
    starts, ends = addresses[np.r_[0, breaks]], addresses[np.r_[breaks - 1, -1]] + width
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        while start < end:
            size = min(end - start, piece_bytes - start % piece_bytes)
            yield start, size
            start += size


def pin(mapping: Mapping, stop: threading.Event, device: torch.device, piece_bytes: int = PIECE_BYTES) -> None:
    """Pin the pool piece by piece, for as long as `mapping` lives. Pieces not yet pinned work too, more slowly.

    Not while a CUDA graph is being captured, on any thread: that would spoil the capture.
    """
    torch.cuda.set_device(device)
    pinned: list[int] = []
    weakref.finalize(mapping, _unpin, device, pinned, mapping.memory).atexit = False
    for address, size in extents(np.array([mapping.memory.ctypes.data]), len(mapping.memory), piece_bytes):
        if stop.is_set():
            return
        # CUDA keeps the last error per thread, so a failure here does not reach the engine's next launch.
        if error := int(torch.cuda.cudart().cudaHostRegister(address, size, _HOST_REGISTER_PORTABLE)):
            logger.warning("kvpool: CUDA error %d while pinning the pool. Copies will be slower.", error)
            return
        pinned.append(address)


def _unpin(device: torch.device, pinned: list[int], _keep_mapped: Bytes) -> None:
    with torch.cuda.device(device):
        for address in pinned:
            torch.cuda.cudart().cudaHostUnregister(address)


def _evenly_spaced(layers: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Split `layers` into runs that have one shape and lie at equal distances in one allocation."""
    found: list[list[torch.Tensor]] = []
    for layer in layers:
        if found and _continues(found[-1], layer):
            found[-1].append(layer)
        else:
            found.append([layer])
    return found


def _continues(run: Sequence[torch.Tensor], layer: torch.Tensor) -> bool:
    last = run[-1]
    alike = (layer.shape, layer.stride()) == (last.shape, last.stride())
    together = layer.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
    step = layer.storage_offset() - last.storage_offset()
    even = len(run) == 1 or step == last.storage_offset() - run[-2].storage_offset()
    return bool(alike and together and step > 0 and even)
