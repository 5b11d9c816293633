"""One request as a trace states it, in any of the formats."""

import hashlib
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

MAX_DAYS = 31
MAX_REQUESTS = 2_000_000
MAX_BLOCKS = 50_000_000  # over all prompts, with repeats
NO_BLOCK_IDS = (
    "A trace with no block ids, such as Azure's or BurstGPT, cannot be simulated: nothing in it says which prompts "
    "share a prefix. Use one with hash_ids."
)

Ids = NDArray[np.int64]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e19)]


class BadTrace(Exception):
    """The message names the line, if there is one, and the cause."""


class Fields(msgspec.Struct, gc=False):
    """Those typed `Any` are checked only where they are used, since other formats put what they like in them."""

    input_length: Tokens | None = None
    hash_ids: list[int] | None = None
    timestamp: Time | None = None
    parent_chat_id: Any = None
    session_id: Any = None
    context_mode: Any = None
    delay: Any = None
    output_length: Any = None


class Row(NamedTuple):
    place: str  # for messages: "line 3" or "item 3"
    input_length: int
    ids: Ids
    fields: Fields


_decode = msgspec.json.Decoder(Fields, strict=False).decode


def parse_row(place: str, content: str | msgspec.Raw) -> Row:
    try:
        fields = _decode(content)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadTrace(
            f"{place}: {error}. A request is a JSON object with timestamp, input_length and hash_ids. "
            "Give each its own line, or put all in one array."
        ) from error
    if fields.hash_ids is None:
        raise BadTrace(f"{place}: missing required field `hash_ids`. {NO_BLOCK_IDS}")
    if fields.input_length is None:
        raise BadTrace(f"{place}: missing required field `input_length`. Give the prompt's length in tokens.")
    ids = _packed(fields.hash_ids)
    fields.hash_ids = None  # as a list, they take five times the memory
    return Row(place, fields.input_length, ids, fields)


def check_size(place: str, *, requests: int, blocks: int) -> None:
    """Refuse a trace as soon as its counts up to `place` pass a limit."""
    if requests > MAX_REQUESTS or blocks > MAX_BLOCKS:
        raise BadTrace(
            f"{place}: a trace has at most {MAX_REQUESTS:,} requests, and {MAX_BLOCKS:,} blocks in all its prompts "
            "together. Keep only what comes before this."
        )


def _packed(ids: list[int]) -> Ids:
    try:
        return np.array(ids, np.int64)
    except OverflowError:
        return np.array([each if -(2**63) <= each < 2**63 else _digest(each) for each in ids], np.int64)


def _digest(wide_id: int) -> int:
    return int.from_bytes(hashlib.blake2b(hex(wide_id).encode(), digest_size=8).digest(), signed=True)
