"""What is known of each of vLLM's settings: whether it can change the bytes of a block, and why.

These tables are the only way for a setting to stay out of the fingerprint. One that they lack counts by its value, so
a gap costs hits and never a wrong answer. Tests compare them with vLLM's source.

"Harmless" allows for rounding. Kernels that compute the same function at the same precision differ by no more than
two batches of one engine do, and vLLM's own prefix cache accepts that.
"""

from enum import Enum, auto
from typing import NamedTuple


class Classification(Enum):
    FINGERPRINTED = auto()  # by its value
    QUANTIZED = auto()  # fingerprinted by its value, if the weights are quantized
    COVERED = auto()  # fingerprinted by its effect, in the part that the reason names
    NESTED = auto()  # a configuration whose own fields are judged
    REFUSED = auto()  # with any value that matters, the plugin stands down
    HARMLESS = auto()


FINGERPRINTED, QUANTIZED, COVERED, NESTED, REFUSED, HARMLESS = Classification


class Entry(NamedTuple):
    classification: Classification
    reason: str


Table = dict[str, Entry]
Row = tuple[Classification, str, str]  # the last has names, separated by white space


def table(*rows: Row) -> Table:
    entries: Table = {}
    for classification, reason, names in rows:
        for name in names.split():
            if name in entries:
                raise ValueError(f"{name} is listed twice. Keep one of its rows.")
            entries[name] = Entry(classification, reason)
    return entries
