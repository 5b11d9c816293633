"""Read the rows of a trace file: JSON lines or one JSON array, plain or gzipped."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from kvpool_cli.replay.trace.rows import NO_BLOCK_IDS, BadTrace, Row, check_size, parse_row

MAX_LINE_CHARACTERS = 16 << 20
MAX_ARRAY_CHARACTERS = 500_000_000  # an array is held in memory whole

_GZIP_MAGIC = b"\x1f\x8b"
_CSV_HEADER = re.compile(r"""[\w "'.()-]*(?:[,;\t][\w "'.()-]*)+""")
_LFS_POINTER = "version https://git-lfs"


def read_rows(path: Path) -> list[Row]:
    rows: list[Row] = []
    blocks = 0
    with path.open("rb") as file:
        try:
            data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors="replace") as text:
                for row in _rows(text):
                    rows.append(row)
                    blocks += len(row.ids)
                    check_size(row.place, requests=len(rows), blocks=blocks)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BadTrace(f"its gzip data is damaged ({error}). Get the file again.") from error
    return rows


def _rows(text: TextIO) -> Iterator[Row]:
    first = True
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        # Files that were joined end to end have a byte order mark in the middle.
        content = line.removeprefix("\ufeff").lstrip()
        if not content:
            continue
        if first and content.startswith("["):
            yield from _items(content + text.read(MAX_ARRAY_CHARACTERS + 1))
            return
        if len(line) > MAX_LINE_CHARACTERS:
            raise BadTrace(
                f"line {number}: it has more than {MAX_LINE_CHARACTERS:,} characters. Give each request its own line."
            )
        if first:
            _refuse_other_kinds(content.rstrip())
            first = False
        yield parse_row(f"line {number}", content)


def _items(array: str) -> Iterator[Row]:
    as_lines = "Write one request a line, as `jq -c '.[]'` does."
    if len(array) > MAX_ARRAY_CHARACTERS:
        raise BadTrace(f"its JSON array has more than {MAX_ARRAY_CHARACTERS:,} characters. {as_lines}")
    try:
        items = msgspec.json.decode(array, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadTrace(f"it begins as a JSON array, but is not one whole array: {error}. {as_lines}") from error
    for number, item in enumerate(items, 1):
        yield parse_row(f"item {number}", item)


def _refuse_other_kinds(first_line: str) -> None:
    """Name the files that are most often taken for a usable trace."""
    if first_line.startswith(_LFS_POINTER):
        raise BadTrace("it is a Git LFS pointer, not the trace itself. Get that with `git lfs pull`.")
    if _CSV_HEADER.fullmatch(first_line):
        if "hash_ids" in first_line:
            raise BadTrace("it is CSV, and only JSON is read. Write each request as a JSON object on its own line.")
        raise BadTrace(f"it is CSV with no hash_ids column. {NO_BLOCK_IDS}")
