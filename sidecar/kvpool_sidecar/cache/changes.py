"""What has happened to a pool's blocks. The pool queues these events in order, and its owner hands them on.

They name slots, which is cheap, so read an event before the pool changes again or follow the later ones too. Only a
removal carries keys, since its slots may be written again at once.
"""

from enum import StrEnum
from typing import NamedTuple

from kvpool.protocol.keys import Keys, Mask
from kvpool.protocol.layout import SlotIds


class DemotionCause(StrEnum):
    FINISHED_SENDING = "finished_sending"
    OWNER_COUNT = "owner_count"
    NEW_KEEPER = "new_keeper"


class Stored(NamedTuple):
    """Blocks were saved or fetched. `written` of them are new; a policy may count resident ones as saved again."""

    slots: SlotIds
    written: int
    fetched: bool
    chain: int  # how many blocks the write has named


class TakenOver(NamedTuple):
    """Blocks have the classes that they had in a leaving pool. `written` of them are new here."""

    slots: SlotIds
    retained: Mask
    written: int


class Removed(NamedTuple):
    slots: SlotIds
    keys: Keys
    evicted_from: int | None  # the blocks' class, or None if they were withdrawn


class Moved(NamedTuple):
    """The policy has given these blocks the other class."""

    slots: SlotIds
    demoted_by: DemotionCause | None  # None if they became retained


class Recalled(NamedTuple):
    """These checkpoints are withdrawn from the disk, whether or not memory still has them."""

    keys: Keys


SlotChange = Stored | TakenOver | Removed | Moved
Change = SlotChange | Recalled
