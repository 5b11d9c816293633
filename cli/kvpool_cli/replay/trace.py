"""Read a request trace in Mooncake's format: one JSON object a line, plain or gzipped."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from kvpool.protocol.keys import MAX_KEYS
from kvpool_cli.replay.workload import Workload, WorkloadRequest

BLOCK_TOKENS = 512
MAX_DAYS = 31
MAX_LINE_CHARACTERS = 16 << 20

_DEFAULT_SIZE = 4_000_000
_GZIP_MAGIC = b"\x1f\x8b"
_USUAL_REPEATS_IN_TIME = 0.9
_PREFILL_START_MS = 100
_PREFILL_TOKENS_PER_MS = 20


class BadTrace(Exception):
    """The message names the line, if there is one, and the cause."""


class _TraceLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e19)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_KEYS * BLOCK_TOKENS)]
    hash_ids: list[int]


_decode = msgspec.json.Decoder(_TraceLine, strict=False).decode


def read_trace(path: Path) -> Workload:
    """Only a prompt's full blocks count, as in vLLM. The answers are left out, since the format has no ids for them."""
    entries = sorted(_entries(path), key=lambda numbered: numbered[1].timestamp)
    block_numbers: dict[int, int] = {}
    requests = []
    for line, entry in entries:
        lookup_ms = round(entry.timestamp - entries[0][1].timestamp)
        if lookup_ms > MAX_DAYS * 86_400_000:
            raise BadTrace(
                f"line {line} comes more than {MAX_DAYS} days after line {entries[0][0]}. "
                "Give timestamps in milliseconds, or split the trace."
            )
        blocks = [block_numbers.setdefault(hash_id, len(block_numbers)) for hash_id in entry.hash_ids]
        prompt = blocks[: entry.input_length // BLOCK_TOKENS]
        if prompt:
            save_ms = lookup_ms + _PREFILL_START_MS + entry.input_length // _PREFILL_TOKENS_PER_MS
            requests.append(WorkloadRequest(lookup_ms, save_ms, np.array(prompt, np.intp)))
    if not requests:
        raise BadTrace(f"it has no request of {BLOCK_TOKENS} tokens or more, so nothing could be cached.")
    return Workload(path.name, requests, len(block_numbers), BLOCK_TOKENS, BLOCK_TOKENS, (_DEFAULT_SIZE,))


def timestamp_warning(workload: Workload) -> str | None:
    """Warn of timestamps that look like seconds. Read as milliseconds, they bring turns too close together to hit."""
    if workload.best_hit_rate >= workload.repeat_rate * _USUAL_REPEATS_IN_TIME:
        return None
    return (
        f"{1 - workload.best_hit_rate / workload.repeat_rate:.0%} of the repeated blocks are asked for before their "
        f"first prefill has ended, so they miss. The trace spans {workload.requests[-1].lookup_ms / 1000:,.1f} s: "
        "if its timestamps are seconds, make them milliseconds."
    )


def _entries(path: Path) -> Iterator[tuple[int, _TraceLine]]:
    line = 1
    with path.open("rb") as file:
        try:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace") as text:
                while content := text.readline(MAX_LINE_CHARACTERS + 1):
                    if not content.isspace():
                        yield line, _parse(content)
                    line += 1
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BadTrace(f"its gzip data is damaged from line {line} on ({error}). Get the file again.") from error
        except ValueError as error:
            raise BadTrace(f"line {line}: {error}") from error


def _parse(content: str) -> _TraceLine:
    if len(content) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it has more than {MAX_LINE_CHARACTERS:,} characters. Give each request its own line.")
    try:
        # Files that were joined end to end have a byte order mark in the middle.
        entry = _decode(content.removeprefix("\ufeff"))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{error}. Each line is one JSON object with timestamp, input_length and hash_ids.") from error
    full, begun = entry.input_length // BLOCK_TOKENS, -(-entry.input_length // BLOCK_TOKENS)
    if not full <= len(entry.hash_ids) <= begun:
        raise ValueError(
            f"input_length {entry.input_length} takes {begun} hash_ids, one for each {BLOCK_TOKENS} tokens, "
            f"but there are {len(entry.hash_ids)}."
        )
    if len(set(entry.hash_ids)) < len(entry.hash_ids):
        raise ValueError("hash_ids has an id twice. An id names a whole prefix, so it cannot recur in one prompt.")
    return entry
