"""Decide which content of a LoRA adapter computed a request's blocks, so that the pool's keys can include it.

The engine's block hashes cover an adapter's name and path, but its ranks pick the weights by the adapter's number, and
may load other content under it at any step. Requests of one name and path hit each other's blocks in the engine's own
cache, and a save covers the whole prefix. So they are judged together, as one `LoraBlocks`:

- Its content is what the ranks hold under its first request's number. If they hold nothing yet, that request's own step
  loads it. The request cannot search the pool, and its saves wait for the ranks' report.
- It is spoiled for good if one of its numbers has other content, on any rank. Its requests then neither load nor save.
- It is replaced once none of its requests is left and the engine's cache is rid of their blocks. Until then new
  requests are set apart under other hashes, or steady traffic would keep it alive for ever.

No record is ever dropped, which costs a few KB for each distinct adapter. The engine may still hold a forgotten
number's weights, or a forgotten name's blocks, and those would be saved under the content that is reported next.

Invariant: a save is committed only if one content computed its whole prefix. A rank reports its loads no later than the
end of a copy that follows them, and a commit waits for all ranks, so spoiling voids a wrong save in time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool.engine.digests import digest
from kvpool.engine.lora_content import Content, ExpectedLora, LoraLoad
from kvpool.protocol.bypass import Bypass


class Lora(NamedTuple):
    """An adapter as a request names it."""

    number: int
    name: str
    path: str


@dataclass(eq=False)
class LoraBlocks:
    """The blocks that the engine has computed or loaded under one name and path."""

    content: Content | None = None  # None until a rank has loaded the adapter
    spoiled: Bypass | None = None
    numbers: set[int] = field(default_factory=set)  # that its requests have named


class LoraUse(NamedTuple):
    """One request's adapter."""

    lora: Lora
    blocks: LoraBlocks
    loads: dict[int, LoraLoad]  # each rank's latest under the adapter's number; a live view
    ranks: int

    @property
    def bypass(self) -> Bypass | None:
        """Why the request may not search the pool now."""
        return self.blocks.spoiled or (Bypass.LORA_NOT_LOADED if len(self.loads) < self.ranks else None)

    @property
    def expected(self) -> ExpectedLora:
        assert self.blocks.content is not None
        return ExpectedLora(self.lora.number, self.blocks.content)

    def origin(self, model_origin: str | None) -> str | None:
        """Return the name of the model with this adapter, if both are known."""
        if self.bypass or model_origin is None:
            return None
        return f"{digest(self.blocks.content)[:32]}+{model_origin}"  # which ends in vLLM's version


class Loras:
    def __init__(
        self, *, ranks: int, void_saves: Callable[[LoraBlocks], None], try_evict: Callable[[LoraBlocks], bool] | None
    ) -> None:
        """`try_evict` takes blocks out of the engine's cache, unless one of their requests is left.

        It is None if the engine keeps more of an adapter's work than blocks, so that nothing spoiled can be replaced.
        """
        self._ranks, self._void_saves, self._try_evict = ranks, void_saves, try_evict
        self._loads: dict[int, dict[int, LoraLoad]] = defaultdict(dict)  # by number and rank
        self._blocks: dict[tuple[str, str], LoraBlocks] = defaultdict(LoraBlocks)  # by name and path
        self._computed_by: dict[int, set[LoraBlocks]] = defaultdict(set)  # by number

    def note_loads(self, loads: Iterable[LoraLoad]) -> None:
        """A report that was overtaken counts too, since its content may have computed a step."""
        for load in loads:
            latest = self._loads[load.number]
            if load.rank not in latest or latest[load.rank].serial < load.serial:
                latest[load.rank] = load
            for blocks in list(self._computed_by[load.number]):
                self._note_content(blocks, load.content)

    def admit(self, lora: Lora) -> LoraUse | None:
        """Call this before the engine looks a new request up. Return None if it must be set apart."""
        content, blocks = self._held_content(lora), self._blocks[lora.name, lora.path]
        if content:
            self._note_content(blocks, content)
        if blocks.spoiled and self._try_evict and not isinstance(content, Bypass):
            if not self._try_evict(blocks):
                return None
            blocks = self._blocks[lora.name, lora.path] = LoraBlocks(content)
        if not blocks.spoiled:
            blocks.numbers.add(lora.number)
            self._computed_by[lora.number].add(blocks)
        return LoraUse(lora, blocks, self._loads[lora.number], self._ranks)

    def salt_apart(self, lora: Lora, cache_salt: str | None) -> str:
        """Return the salt of a request that is set apart. It is another after each load, which may be a change."""
        serials = {rank: load.serial for rank, load in self._loads[lora.number].items()}
        return digest(["kvpool_lora", lora.number, serials, cache_salt])

    def _held_content(self, lora: Lora) -> Content | Bypass | None:
        loads = self._loads[lora.number].values()
        if any(load.path != lora.path for load in loads):  # the engine uses that one if it still has it, or else this
            return Bypass.LORA_UNIDENTIFIED
        contents = {load.content for load in loads}
        return Bypass.LORA_CHANGED if len(contents) > 1 else next(iter(contents), None)

    def _note_content(self, blocks: LoraBlocks, content: Content | Bypass) -> None:
        if blocks.spoiled:
            return
        if isinstance(content, Bypass) or blocks.content not in (None, content):
            blocks.spoiled = content if isinstance(content, Bypass) else Bypass.LORA_CHANGED
            for number in blocks.numbers:
                self._computed_by[number].remove(blocks)
            self._void_saves(blocks)
        else:
            blocks.content = content
