"""What the ranks tell their scheduler after a step, beside the ends of their jobs."""

from dataclasses import dataclass

from kvpool.engine.lora_content import LoraLoad


@dataclass(frozen=True)
class RankNews:
    """The engine carries this to the scheduler, pickled, and merges that of all ranks on the way."""

    retired: bool = False  # a rank's weights have changed
    lora_loads: tuple[LoraLoad, ...] = ()

    def __bool__(self) -> bool:
        return self != RankNews()

    def merged(self, other: "RankNews") -> "RankNews":
        return RankNews(retired=self.retired or other.retired, lora_loads=self.lora_loads + other.lora_loads)
