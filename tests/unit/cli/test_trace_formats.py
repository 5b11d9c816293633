"""Bailian's rows and AIPerf's sessions, against the same traffic written out token by token."""

import json
import random

import pytest

from kvpool_cli.replay.trace import BadTrace
from tests.unit.cli.support import json_lines, results, row

WHOLE, NEW_PARTS = "message_array_with_responses", "deltas_without_responses"


def ids_of(tokens, size, names, *, by_prefix):
    starts = range(0, len(tokens), size)
    return [names.setdefault(tuple(tokens[0 if by_prefix else at : at + size]), len(names)) for at in starts]


def traffic(size):
    """Return the same chats in each format. Users repeat themselves, and no part ends on a block boundary by design."""
    draw, names = random.Random(size), {}
    formats = {"mooncake": [], "bailian": [], "aiperf": []}
    for chat in range(24):
        tokens, now_ms = [], chat * 7001
        for turn in range(draw.randint(1, 5)):
            new = [draw.randint(1, 2)] * draw.randint(1, 5 * size)
            new = new if turn else [0] * (2 * size + 3) + new
            answer, delay = draw.randint(1, 2 * size), draw.randint(0, 40_000)
            now_ms += delay if turn else 0
            tokens = tokens + new
            timing = {"delay": float(delay)} if turn else {"timestamp": float(now_ms)}
            part = {"input_length": len(new), "hash_ids": ids_of(new, size, names, by_prefix=False)}
            formats["aiperf"].append({"session_id": f"s{chat}", "output_length": answer} | timing | part)
            formats["mooncake"].append(row(now_ms, len(tokens), ids_of(tokens, size, names, by_prefix=True)))
            own_ids = ids_of(tokens, size, names, by_prefix=False)
            formats["bailian"].append(row(now_ms / 1000, len(tokens), own_ids, chat_id=chat, parent_chat_id=-1))
            now_ms += 200 + len(tokens) // 20 + 20 * answer
            tokens = tokens + [100 + chat] * answer
    return formats


def chains(workload):
    return [request.prompt.tolist() for request in workload.requests]


def turn(input_length, hash_ids, **others):
    return {"session_id": "a", "input_length": input_length, "output_length": 90, "hash_ids": hash_ids} | others


@pytest.mark.parametrize("size", [16, 64])
def test_the_same_traffic_gives_the_same_hit_rate_in_every_format(tmp_path, size):
    formats = traffic(size)
    files = {name: json_lines(rows) for name, rows in formats.items()} | {"array": json.dumps(formats["aiperf"])}
    found = {}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        cases = results(tmp_path / name, "--tokens", f"{80 * size},1M", "--policy", "lru").values()
        found[name] = [(case["blockTokens"], case["blocks"], case["hitRate"]) for case in cases]

    small, ample = found["mooncake"]
    assert small[0] == size
    assert 0.1 < small[2] < ample[2] - 0.05
    assert found == dict.fromkeys(files, found["mooncake"])


def test_an_id_after_another_prefix_is_another_block(read):
    prompts = [[1, 2, 3], [4, 2, 3], [1, 2, 2], [1, 2, 2, 3], [1]]

    workload = read([row(n * 1000, 512 * len(ids), ids) for n, ids in enumerate(prompts)])

    assert chains(workload) == [[0, 1, 2], [3, 4, 5], [0, 1, 6], [0, 1, 6, 7], [0]]


def test_two_bailian_rows_are_enough_to_know_the_format(read):
    workload = read([row(1.25, 40, [0, 1, 2], parent_chat_id=-1), row(31.5, 70, [0, 1, 3, 4, 5], parent_chat_id=7)])

    assert (workload.block_tokens, workload.last_lookup_ms) == (16, 30_250)
    assert chains(workload) == [[0, 1], [0, 1, 3, 4]]


def test_a_later_turn_holds_the_history_and_waits_for_the_answer_and_the_delay(read):
    workload = read([turn(1100, [0, 1, 2], timestamp=0.0), turn(900, [3, 4], delay=8200.0), turn(9, [5])])

    assert chains(workload) == [[0, 1], [0, 1, 3, 4], [0, 1, 3, 4]]
    assert [request.lookup_ms for request in workload.requests] == [0, 155 + 1900 + 8200, 10_255 + 204 + 1900]


@pytest.mark.parametrize(("answer", "shared"), [(0, 2), (512, 1)])
def test_equal_sessions_share_blocks_up_to_their_first_answer(read, answer, shared):
    rows = [turn(512, [0], session_id=n, timestamp=n * 60_000, output_length=answer) for n in (0, 1)]
    rows += [turn(512, [1], session_id=n, delay=5) for n in (0, 1)]

    _, one, _, other = chains(read(rows))

    assert len(set(one) & set(other)) == shared


@pytest.mark.parametrize(
    "rows",
    [
        [turn(1024, [0, 1], timestamp=0), turn(1700, [0, 1, 2, 3], timestamp=9000)],
        [turn(1024, [0, 1], timestamp=0), turn(1700, [0, 1, 2, 3], delay=9, context_mode=WHOLE)],
        [turn(1024, [0, 1], timestamp=0), turn(586, [2, 3], timestamp=9000, context_mode=NEW_PARTS)],
    ],
)
def test_a_turn_with_a_timestamp_is_a_whole_prompt_unless_context_mode_says_otherwise(read, rows):
    assert chains(read(rows)) == [[0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (turn(1700, [0, 1, 2, 3], delay=9), "begins with the prompt before it.*context_mode"),
        (turn(300, [2], timestamp=9000), "no such turn begins like.*context_mode"),
        (turn(300, [2], context_mode="other"), "context_mode is unknown"),
        (turn(300, [2], timestamp=1, context_mode=NEW_PARTS), "arrives before line 1"),
        (turn(300, [2], delay=-1), "delay: Expected `float` >= 0"),
        (turn(300, [2], delay=9, session_id="b"), "put the turns in order"),
    ],
)
def test_a_turn_that_cannot_be_placed_is_refused(read, second, cause):
    with pytest.raises(BadTrace, match=f"^line 2.*{cause}"):
        read([turn(1024, [0, 1], timestamp=5), second])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(None, "line 1: output_length"), (2**31, "line 2: its prompt has 4,194,306 blocks"), (10**7, "50,000,000 blocks")],
)
def test_answers_must_be_known_and_count_towards_the_limits(read, answer, cause):
    rows = [turn(512, [0], session_id=n // 10, output_length=answer) for n in range(1000)]
    for first in rows[::10]:
        first["timestamp"] = 0

    with pytest.raises(BadTrace, match=cause):
        read(rows)


@pytest.mark.parametrize(("second_start", "noted"), [(0, True), (50, False)])
def test_sessions_that_all_start_at_once_are_pointed_out(read, second_start, noted):
    rows = [turn(512, [0], timestamp=0), turn(9, [1]), turn(512, [0], session_id="b", timestamp=second_start)]

    assert ("All 2 sessions start at once" in "".join(read(rows).notes)) is noted
