"""Show that a loaded model has the very tensors that it had before, without a copy of them.

Parameters are not enough. Loading derives tensors and scales from them, and keeps those in plain attributes, which a
sleep may discard and a reload may not restore. So every tensor and every float that can be reached from the model
counts. Scratch space among them can only make equal weights look different.

A tensor is summed where it lies, since hashing it on the host would take about a second for each GB. Each piece gives
two sums of its 32-bit words times random 64-bit factors, so two different pieces agree with a chance below 2^-64.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from kvpool.engine.digests import digest

PIECE_WORDS = 1 << 19  # bounds the device memory that this takes to about 20 MB


class ModelChecksums:
    """`skipped` are ranges of addresses. Of objects that are no modules, those are searched that `follows` accepts."""

    def __init__(self, model: object, *, skipped: Sequence[range], follows: Callable[[object], bool]) -> None:
        self._skipped, self._follows, self._seed = skipped, follows, secrets.randbits(63)
        factors = _Factors(self._seed)
        self._checksums = {path: _checksum(value, factors) for path, value in self._values(model).items()}

    def difference_from(self, model: object) -> str | None:
        """Return the path of the first value that differs, or None."""
        values, factors = self._values(model), _Factors(self._seed)
        if only_in_one := values.keys() ^ self._checksums.keys():
            return min(only_in_one)
        return next(
            (path for path, value in values.items() if _checksum(value, factors) != self._checksums[path]), None
        )

    def _values(self, model: object) -> dict[str, torch.Tensor | float]:
        found: dict[str, torch.Tensor | float] = {}
        seen, to_visit = set(), [("", model)]
        while to_visit:
            path, value = to_visit.pop()
            if isinstance(value, float) or (isinstance(value, torch.Tensor) and not self._is_skipped(value)):
                found[path] = value
            if id(value) not in seen:
                seen.add(id(value))
                to_visit += sorted(((f"{path}/{name}", part) for name, part in self._parts(value)), key=_path)
        return found

    def _parts(self, value: object) -> Iterator[tuple[object, object]]:
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from enumerate(value)
        elif isinstance(value, torch.nn.Module | torch.Tensor) or self._follows(value):
            yield from getattr(value, "__dict__", {}).items()

    def _is_skipped(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or any(tensor.data_ptr() in addresses for addresses in self._skipped)


class _Factors(dict[torch.device, torch.Tensor]):
    """Made from the seed for each use, so that no sleep can discard them."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __missing__(self, device: torch.device) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self._seed)
        factors = torch.empty(2, PIECE_WORDS, dtype=torch.int64, device="cpu")
        self[device] = factors.random_(-(1 << 63), None, generator=generator).to(device)
        return self[device]


def _checksum(value: torch.Tensor | float, factors: _Factors) -> str:
    if isinstance(value, float):
        return value.hex()
    # In the order of its memory, so that a transposed weight is not copied.
    order = sorted(range(value.dim()), key=lambda axis: -value.stride(axis))
    data = value.detach().permute(order).contiguous().as_strided([value.numel()], [1]).view(torch.uint8)
    sums = [_sums(piece, factors[value.device]) for piece in data.split(4 * PIECE_WORDS)]
    address = value.data_ptr() if value.is_cuda else None  # a captured graph goes on reading the old one
    return digest([str(value.dtype), list(value.shape), value.stride(), address, torch.stack(sums).tolist()])


def _sums(piece: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    if len(piece) % 4 or piece.storage_offset() % 4 or not len(piece):
        piece = torch.cat([piece, piece.new_zeros(4 - len(piece) % 4)])[: 4 * PIECE_WORDS]
    words = piece.view(torch.int32)
    return (factors[:, : len(words)] * words).sum(1)


def _path(item: tuple[str, object]) -> str:
    return item[0]
