"""What a trace settles about its block size and its unit of time, and what it leaves to a flag."""

import random

import pytest

from kvpool_cli.replay.trace import BadTrace, TimeUnit
from tests.unit.cli.support import chatty_prompts, row

CHATS = chatty_prompts(150)
EPOCH = 1_760_000_000


def sized(*shapes):
    """Return a row for each pair of a length and a number of ids."""
    return [row(n * 9000, length, list(range(count))) for n, (length, count) in enumerate(shapes)]


def timed(times, prompts=CHATS, **others):
    return [row(time, 512 * len(prompt), prompt, **others) for time, prompt in zip(times, prompts, strict=True)]


def every(gap, *, start=0):
    return [start + n * gap for n in range(len(CHATS))]


@pytest.mark.parametrize("partial_has_id", [True, False])
@pytest.mark.parametrize("size", [1, 16, 17, 100, 256, 512, 528, 1024])
def test_any_block_size_is_found_from_the_lengths(read, size, partial_has_id):
    lengths = random.Random(0).choices(range(1, 20 * size), k=200)

    rows = sized(*((length, -(-length // size) if partial_has_id else length // size) for length in lengths))

    assert read(rows).block_tokens == size


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(600, 2)], 512),
        ([(1100, 3), (1100, 2)], 512),
        ([(128, 2), (192, 3)], 64),
        ([(10_200, 40), (9990, 40)], 256),
    ],
)
def test_a_few_rows_give_the_size_that_stands_out(read, shapes, size):
    assert read(sized(*shapes)).block_tokens == size


@pytest.mark.parametrize(
    ("shapes", "fits"),
    [
        ([(40, 3), (70, 5)], "12 to 17 tokens"),
        ([(100, 1), (200, 2)], "67 to 199 tokens"),
        ([(64, 4)], "13 to 21 tokens"),
        ([(2048, 1)], "1025 tokens or more"),
    ],
)
def test_an_open_block_size_is_refused_with_the_flag(read, shapes, fits):
    with pytest.raises(BadTrace, match=f"fits blocks of {fits}.*--block-tokens"):
        read(sized(*shapes))


def test_a_given_block_size_wins_where_it_fits_and_is_refused_where_not(read):
    assert read(sized((1100, 2)), block_tokens=1024).block_tokens == 1024
    with pytest.raises(BadTrace, match=r"^line 1.* each 16 tokens.*fits blocks of 367 to 1099.*--block-tokens"):
        read(sized((1100, 2)), block_tokens=16)


def test_the_odd_row_is_named_even_when_it_comes_first(read):
    with pytest.raises(BadTrace, match=r"^line 1.* each 16 tokens.*No block size fits"):
        read(sized((1100, 3), (400, 25), (810, 51)))


@pytest.mark.parametrize(
    "times",
    [
        every(2.5),
        every(2.5, start=EPOCH),
        every(2500, start=EPOCH * 10**3),
        every(2500 * 10**3, start=EPOCH * 10**6),
        every(2500 * 10**6, start=EPOCH * 10**9),
        every(2500, start=0.125),
    ],
    ids=["seconds", "date in s", "date in ms", "date in us", "date in ns", "fractions of a millisecond"],
)
def test_a_unit_that_the_trace_settles_needs_no_flag(read, times):
    assert read(timed(times)).sha256 == read(timed(every(2500))).sha256


def test_a_date_in_whole_seconds_needs_no_flag(read):
    assert read(timed(every(2, start=EPOCH))).sha256 == read(timed(every(2000))).sha256


OPEN = {
    "whole seconds": timed(every(2)),
    "a request a minute": timed(every(60)),
    "two turns": timed([0, 8.2], [[0], [0, 1]]),
    "a burst on each document": timed([n * 1.5 for n in range(90)], [[n // 3, 100 + n] for n in range(90)]),
    "a cycle of which much is in prefill": timed(range(0, 400, 2), [[n % 100] for n in range(200)]),
    "hours of seconds, with reuse after hours and at once": timed(
        range(0, 18_000, 20), [[n % 400] if n % 4 else [1000 + n // 8] for n in range(900)]
    ),
    "quick turns among slow repeats": timed([0, 30, 9000], [[0], [0, 1, 2, 3], [0, 1, 2, 3]]),
}


@pytest.mark.parametrize("case", OPEN)
def test_an_open_unit_is_refused_and_then_read_as_the_flag_says(read, case):
    with pytest.raises(BadTrace, match="--time-unit s or --time-unit ms"):
        read(OPEN[case])

    last = OPEN[case][-1]["timestamp"]
    assert read(OPEN[case], time_unit=TimeUnit.parse("s")).last_lookup_ms == round(last * 1000)
    assert read(OPEN[case], time_unit=TimeUnit.parse("Milliseconds")).last_lookup_ms == round(last)


@pytest.mark.parametrize("start", [0, EPOCH])
def test_months_of_seconds_do_not_pass_for_an_hour_of_milliseconds(read, start):
    with pytest.raises(BadTrace, match="--time-unit"):
        read(timed([*every(2, start=start)[:-1], start + 60 * 86_400]))


MILLISECONDS = {
    "one request": timed([0], [[0]]),
    "nothing repeats": timed([0, 1, 2], [[0], [1], [2]]),
    "all at once": timed([7, 7], [[0], [0, 1]]),
    "two turns": timed([0, 200], [[0], [0, 1]]),
    "a burst, and then a turn": timed([0, 10, 8200], [[0, 1, 2], [0, 3], [0, 1, 2, 4]]),
    "chats, a few of them hasty": timed(every(150)),
    "one hasty repeat": timed(range(0, 7000, 100), [[0], *([n] for n in range(69))]),
    "one hasty follow-up": timed(
        range(0, 12_000, 100), [[*range(90, 99)], [*range(90, 100)], *([n % 59] for n in range(118))]
    ),
    "a burst in an hour": timed([0, 10, 3_600_000], [[0], [0], [1]]),
    "a busy system prompt": timed(range(0, 30_000, 20), [[0, 1 + n] for n in range(1500)]),
    "fields like Bailian's": timed(every(1000), parent_chat_id=-1),
    "Bailian's, converted": [row(time, 32, [0, 1], parent_chat_id=-1) for time in (0, 600_000)],
}


@pytest.mark.parametrize("case", MILLISECONDS)
def test_milliseconds_need_no_flag(read, case):
    assert "read as milliseconds" in read(MILLISECONDS[case]).notes[0]
