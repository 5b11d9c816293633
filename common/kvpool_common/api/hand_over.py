"""What a leaving sidecar says of its hand-over. Its log, the metaserver and the operator's Event all show this."""

from enum import StrEnum

from kvpool_common.api.model import Model

# Of a pod's grace period, this much is kept for what follows a hand-over: peers' last reads, and the exit.
EXIT_SECONDS = 5


class Loss(StrEnum):
    """Why blocks were left behind."""

    NO_TIME = "noTime"
    NO_ROOM = "noRoom"
    NO_TAKER = "noTaker"
    NO_DIRECTORY = "noDirectory"
    INTERRUPTED = "interrupted"  # the sidecar fell silent before it had finished


_EXPLANATIONS: dict[str, str] = {
    Loss.NO_TIME: "time ran out",
    Loss.NO_ROOM: "the other pods are full of newer blocks, or were reset since these were saved",
    Loss.NO_TAKER: "no pod with the same fingerprint could take them",
    Loss.NO_DIRECTORY: "the metaserver was out of reach",
    Loss.INTERRUPTED: "the sidecar was killed or cut off before it had finished",
}


class HandOver(Model):
    """Until it has `finished`, `lost` counts the last copies that are still to go."""

    id: str = ""  # random
    name: str = ""  # of the sidecar
    finished: bool = False
    block_bytes: int = 0
    handed_over: int = 0
    on_disk: int = 0  # last copies that no pod took, and that a disk holds
    lost: int = 0
    cause: str = ""  # a `Loss`, if any was lost. A later release may have others.
    seconds: float = 0.0  # spent moving blocks
    grace_seconds_needed: int | None = None  # to save all. None if more time would not help, or no speed is known.

    @property
    def had_blocks(self) -> bool:
        return bool(self.handed_over or self.on_disk or self.lost)

    def describe(self) -> str:
        text = f"Handed over {self._amount(self.handed_over)} in {self.seconds:.1f} s"
        if self.on_disk:
            text += f", left {self._amount(self.on_disk)} on disk"
        if not self.lost:
            return f"{text}, and lost none."
        text += f", and lost {self._amount(self.lost)}: {_EXPLANATIONS.get(self.cause, self.cause)}."
        if self.grace_seconds_needed is None:
            return text
        return (
            f"{text} A grace period of {self.grace_seconds_needed} s would have saved it all, with "
            f"{self.grace_seconds_needed - EXIT_SECONDS} s of it for the hand-over."
        )

    def _amount(self, blocks: int) -> str:
        return f"{blocks:,} block{'s' * (blocks != 1)} ({blocks * self.block_bytes / (1 << 20):,.1f} MiB)"
