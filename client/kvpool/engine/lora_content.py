"""What the ranks and the scheduler tell each other about LoRA adapters.

An adapter's content is a digest of its files and of the settings that decide how they apply. The engine knows an
adapter by a number, and loads it from a path if it holds none under that number.
"""

from typing import NamedTuple

from kvpool.protocol.bypass import Bypass

Content = str


class LoraLoad(NamedTuple):
    """From now on, a rank computes the requests of an adapter's number with this content."""

    rank: int
    serial: int  # counts the rank's reports, which may overtake each other
    number: int
    path: str
    content: Content | Bypass  # or why none can be relied on


class ExpectedLora(NamedTuple):
    """The content that computed the blocks of a load, and so must compute the rest of its request."""

    number: int
    content: Content
