import gzip
import json

import pytest

from kvpool_cli.replay.trace import BadTrace, file, rows
from kvpool_cli.replay.trace.file import MAX_LINE_CHARACTERS

ENTRIES = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [70, 71, 72]},
    {"timestamp": 40, "input_length": 300, "output_length": 5, "hash_ids": [73]},
    {"timestamp": 900, "input_length": 1536, "output_length": 5, "hash_ids": [70, 71, 74]},
]


def lines(change=lambda entry: {}, entries=ENTRIES):
    return "".join(json.dumps(entry | change(entry), ensure_ascii=False) + "\n" for entry in entries)


CLEAN = lines()
FIRST = lines(entries=ENTRIES[:1])


def test_only_full_blocks_count_and_a_prompt_is_saved_when_its_prefill_ends(read):
    requests = [(r.lookup_ms, r.save_ms, r.prompt.tolist(), r.answer.tolist()) for r in read(CLEAN).requests]

    assert requests == [(0, 155, [0, 1], []), (900, 1076, [0, 1, 4], [])]


SAME = {
    "gzip": gzip.compress(CLEAN.encode()),
    "bom": CLEAN.encode("utf-8-sig"),
    "gzip with bom": gzip.compress(CLEAN.encode("utf-8-sig")),
    "bom on each part of a joined file": "\ufeff" + CLEAN.replace("\n", "\n\ufeff", 1),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\n\n"),
    "no final newline": CLEAN.rstrip(),
    "extra fields": lines(lambda entry: {"user": "a\u2028b", "tools": [{"n": None}]}),
    "extra field in latin-1": lines(lambda entry: {"user": "Zoë"}).encode("latin-1"),
    "floats": lines(lambda entry: {name: float(entry[name]) for name in ("timestamp", "input_length")}),
    "quoted numbers": lines(lambda entry: {"timestamp": str(entry["timestamp"])}),
    "time since 1970": lines(lambda entry: {"timestamp": entry["timestamp"] + 1_760_000_000_000}),
    "64-bit hashes": lines(lambda entry: {"hash_ids": [2**64 - n for n in entry["hash_ids"]]}),
    "exponents": CLEAN.replace("900", "9e2").replace("1100", "1.1e3").replace("[70,", "[7e1,"),
    "array": json.dumps(ENTRIES),
    "pretty array in utf-16, gzipped": gzip.compress(("\r\n" + json.dumps(ENTRIES, indent=2)).encode("utf-16")),
    "other uses of the fields of sessions": lines(lambda entry: {"delay": "none", "output_length": None}),
    "out of order": lines(entries=ENTRIES[::-1]),
}


@pytest.mark.parametrize("form", SAME)
def test_a_trace_reads_the_same_however_it_was_saved(read, form):
    assert read(SAME[form]).sha256 == read(CLEAN).sha256


def test_another_trace_has_another_digest(read):
    assert read(CLEAN.replace("70, 71, 74", "70, 75, 74")).sha256 != read(CLEAN).sha256


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"timestamp": 5, "input_length": 512, "hash_', "truncated"),
        ("timestamp,input_length,hash_ids", "JSON is malformed"),
        ("[1, 2]", "got `array`"),
        ('{"timestamp": 5, "input_length": 512}', "missing required field `hash_ids`"),
        ('{"timestamp": "noon", "input_length": 512, "hash_ids": [1]}', r"\$.timestamp"),
        ('{"timestamp": "nan", "input_length": 512, "hash_ids": [1]}', r"\$.timestamp"),
        ('{"timestamp": 5, "input_length": -1, "hash_ids": []}', r">= 0 - at `\$.input_length"),
        ('{"timestamp": 5, "input_length": 512, "hash_ids": [1.5]}', r"\$.hash_ids\[0\]"),
        ('{"timestamp": 5, "input_length": 64, "hash_ids": [1, 2, 3, 4]}', "takes 1 hash_ids.* there are 4"),
        ('{"timestamp": 5, "input_length": 2048, "hash_ids": [1]}', "takes 4 hash_ids.* there are 1"),
        ('{"timestamp": 5, "hash_ids": [1]}', "missing required field `input_length`"),
        ('{"input_length": 512, "hash_ids": [1]}', "missing required field `timestamp`"),
        ('{"timestamp": 5, "input_length": 0, "hash_ids": [1]}', "takes 0 hash_ids"),
        ('{"timestamp": 5e12, "input_length": 512, "hash_ids": [1]}', "more than 31 days after line 1"),
        pytest.param("x" * (MAX_LINE_CHARACTERS + 1), "its own line", id="endless"),
    ],
)
def test_a_broken_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(BadTrace, match=f"^line 3.*{cause}"):
        read(FIRST + "\n" + line)


@pytest.mark.parametrize("content", ["", "\n\n", lines(entries=ENTRIES[1:2])])
def test_a_trace_with_nothing_to_cache_is_refused(read, content):
    with pytest.raises(BadTrace, match="no request of 512 tokens"):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00.5,300,20\n", "CSV.*no block ids"),
        ("Timestamp;Model;Request tokens;Response tokens;Log Type\r\n7;a;300;20;b\r\n", "CSV.*no block ids"),
        ('{"timestamp": 5, "input_length": 900}', "line 1.*no block ids"),
        (lines(lambda entry: {"hash_ids": []}), "empty.*no block ids"),
        ('timestamp,input_length,hash_ids\n0,512,"[1]"\n', "CSV, and only JSON is read"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (json.dumps(ENTRIES)[:-9], "not one whole array.*truncated"),
        (json.dumps([ENTRIES[0], 7]), "^item 2: Expected `object`"),
        (json.dumps(ENTRIES[0], indent=2), "^line 1.*its own line, or put all in one array"),
    ],
)
def test_a_file_of_another_kind_is_refused_for_what_it_is(read, content, cause):
    with pytest.raises(BadTrace, match=cause):
        read(content)


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 1), ("MAX_BLOCKS", 3)])
def test_reading_stops_at_the_line_that_passes_a_limit(read, monkeypatch, limit, value):
    monkeypatch.setattr(rows, limit, value)

    with pytest.raises(BadTrace, match=r"^line 2: a trace has at most"):
        read(CLEAN + "never read")


def test_an_array_too_large_to_hold_is_sent_to_lines(read, monkeypatch):
    monkeypatch.setattr(file, "MAX_ARRAY_CHARACTERS", 100)

    with pytest.raises(BadTrace, match="one request a line"):
        read(json.dumps(ENTRIES, indent=2))


def test_a_cut_download_is_refused(read):
    with pytest.raises(BadTrace, match="gzip data is damaged"):
        read(gzip.compress(CLEAN.encode())[:-12])
