"""Give every row its whole prompt and its arrival, which the later turns of an AIPerf session only imply.

Such a turn holds only its new part. Its prompt is the session's earlier prompts and answers, followed by that, and its
`delay` counts from the end of the last answer. An answer has no ids and is its session's own. So is every block from
the first answer on, whatever ids the later turns have, and wherever within a block they begin.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvpool.protocol.keys import MAX_KEYS
from kvpool_cli.replay.trace.rows import BadTrace, Ids, Row, Time, Tokens, check_size
from kvpool_cli.replay.trace.timing import decode_ms, prefill_ms

# The values of AIPerf's `context_mode`.
_NEW_PARTS = "deltas_without_responses"
_WHOLE_PROMPTS = "message_array_with_responses"
_SAY_WHICH = (
    f'Give the rows "context_mode": "{_WHOLE_PROMPTS}" if each holds its whole prompt, or "{_NEW_PARTS}" if each holds '
    "only the new part."
)
_FIRST_MADE_UP_ID = -(2**63)  # far from the ids that traces count up from zero


class Prompt(NamedTuple):
    position: int  # of its row in the file
    timestamp: float  # its own, or the last one in its session
    later_ms: float  # from that timestamp to its arrival
    tokens: int
    stated_ids: Ids  # for its leading blocks
    session: int | None = None  # the position of its session's first row, if the other blocks are that session's own

    def ids(self, block_tokens: int) -> Ids:
        if self.session is None:
            return self.stated_ids
        ids = np.full(-(-self.tokens // block_tokens), _FIRST_MADE_UP_ID + self.session)
        ids[: len(self.stated_ids)] = self.stated_ids
        if self.tokens % block_tokens:  # the next turn has more tokens in this block, which makes it another
            ids[-1] = _FIRST_MADE_UP_ID + self.position
        return ids


def whole_prompts(rows: list[Row], block_tokens: int) -> list[Prompt]:
    """Return them in the order of the rows."""
    sessions: dict[int | str, list[int]] = {}
    for position, row in enumerate(rows):
        name = position if row.fields.session_id in (None, "") else str(row.fields.session_id)
        sessions.setdefault(name, []).append(position)
    turns = [[rows[position] for position in positions] for positions in sessions.values()]
    _refuse_contradiction(turns, block_tokens)
    prompts, total = [], 0
    for positions, session in zip(sessions.values(), turns, strict=True):
        for row, prompt in zip(session, _prompts(positions, session, block_tokens), strict=True):
            # Sessions multiply a small file's blocks, so they are counted before they are made.
            blocks = prompt.tokens // block_tokens
            if blocks > MAX_KEYS:
                raise BadTrace(f"{row.place}: its prompt has {blocks:,} blocks, of at most {MAX_KEYS:,}. Remove it.")
            total += blocks
            check_size(row.place, requests=len(rows), blocks=total)
            prompts.append(prompt)
    return sorted(prompts, key=lambda prompt: prompt.position)


def _prompts(positions: list[int], session: list[Row], block_tokens: int) -> Iterator[Prompt]:
    first = session[0]
    if first.fields.timestamp is None:
        raise BadTrace(
            f"{first.place}: missing required field `timestamp`. Only a later turn can do without: a row that follows "
            "one with the same session_id. Add the time of arrival, or put the turns in order."
        )
    prompt = Prompt(positions[0], first.fields.timestamp, 0, first.input_length, first.ids)
    yield prompt
    accumulates = len(session) > 1 and _holds_new_parts(session)
    for position, (before, row) in zip(positions[1:], pairwise(session), strict=True):
        timestamp, later_ms = _arrival(row, before, prompt)
        if not accumulates:
            prompt = Prompt(position, timestamp, later_ms, row.input_length, row.ids)
        elif timestamp < prompt.timestamp:
            raise BadTrace(f"{row.place} arrives before {before.place}, the turn that it follows. Put them in order.")
        else:
            history = prompt.tokens + _answer_tokens(before)
            stated = prompt.stated_ids[: prompt.tokens // block_tokens]
            if history == len(stated) * block_tokens:  # no answer and no partial block has shifted the new part
                stated = np.concatenate([stated, row.ids[: row.input_length // block_tokens]])
            prompt = Prompt(position, timestamp, later_ms, history + row.input_length, stated, positions[0])
        yield prompt


def _arrival(row: Row, before: Row, its_prompt: Prompt) -> tuple[float, float]:
    """Return a timestamp, and the milliseconds after it. As in AIPerf, a row's own timestamp overrides its delay."""
    if row.fields.timestamp is not None:
        return row.fields.timestamp, 0
    answered_ms = its_prompt.later_ms + prefill_ms(its_prompt.tokens) + decode_ms(_answer_tokens(before))
    return its_prompt.timestamp, answered_ms + _checked(row, "delay", row.fields.delay or 0, Time)


def _holds_new_parts(session: list[Row]) -> bool:
    declared = _declared_mode(session)
    if declared is None:
        return any(row.fields.timestamp is None for row in session)
    return declared == _NEW_PARTS


def _declared_mode(session: list[Row]) -> str | None:
    declared = None
    for row in session:
        mode = row.fields.context_mode
        if mode is not None and (mode not in (_NEW_PARTS, _WHOLE_PROMPTS) or declared not in (None, mode)):
            raise BadTrace(f"{row.place}: its context_mode is unknown, or not that of its session. {_SAY_WHICH}")
        declared = declared or mode
    return declared


def _refuse_contradiction(sessions: list[list[Row]], block_tokens: int) -> None:
    """Turns with a delay are new parts, and those with a timestamp whole prompts, unless their ids say otherwise."""
    delayed: list[tuple[Row, bool]] = []
    stamped: list[tuple[Row, bool]] = []
    for session in sessions:
        if len(session) == 1 or _declared_mode(session):
            continue
        if _holds_new_parts(session):
            delayed += [(row, _extends(before, row, block_tokens)) for before, row in pairwise(session)]
        else:
            stamped += [
                (row, np.array_equal(before.ids[:1], row.ids[:1]))
                for before, row in pairwise(session)
                if before.input_length >= block_tokens
            ]
    repeating = [row for row, extends in delayed if extends]
    if len(repeating) > len(delayed) / 2:
        raise BadTrace(
            f"{repeating[0].place} has no timestamp, as a turn with only its new part would, but begins with the "
            f"prompt before it, as most turns do. {_SAY_WHICH}"
        )
    if stamped and not any(begins_alike for _, begins_alike in stamped):
        raise BadTrace(
            f"{stamped[0][0].place} has a timestamp, as a whole prompt would, but no such turn begins like the one "
            f"before it in its session. {_SAY_WHICH}"
        )


def _extends(before: Row, row: Row, block_tokens: int) -> bool:
    full = before.input_length // block_tokens
    return full > 0 and row.input_length > before.input_length and np.array_equal(before.ids[:full], row.ids[:full])


def _answer_tokens(row: Row) -> int:
    return int(_checked(row, "output_length", row.fields.output_length, Tokens))


def _checked(row: Row, name: str, value: Any, kind: Any) -> float:
    try:
        number: float = msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadTrace(
            f"{row.place}: {name}: {error}. The session's later turns depend on it: give a number."
        ) from error
    return number
