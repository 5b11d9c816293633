"""What the scheduler tells its ranks about the pool's end of a job, which is one save or one load."""

from dataclasses import dataclass

from kvpool.engine.lora_content import ExpectedLora
from kvpool.protocol.layout import SlotIds
from kvpool.session.mapping import Grant


@dataclass
class JobSlots:
    """The engine carries this to the ranks, pickled, beside the job's device blocks."""

    grant: Grant | None  # None: the blocks are gone, and the job is to fail
    slots: SlotIds  # in the order of the device blocks
    block_bytes: int
    lora: ExpectedLora | None = None  # of a load for a request with an adapter
