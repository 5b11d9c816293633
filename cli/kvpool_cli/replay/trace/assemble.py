"""Turn a trace's rows into a workload.

Only a prompt's full blocks count, as in vLLM. Answers are not saved, since no format has ids for them: one counts once
it comes back inside a prompt.
"""

from dataclasses import replace

from kvpool_cli.replay.trace.block_size import block_size
from kvpool_cli.replay.trace.prefixes import PrefixTree
from kvpool_cli.replay.trace.rows import MAX_DAYS, BadTrace, Row
from kvpool_cli.replay.trace.sessions import Prompt, whole_prompts
from kvpool_cli.replay.trace.time_unit import DAY_MS, TimeUnit, unit_from_form, unit_from_traffic
from kvpool_cli.replay.trace.timing import prefill_ms
from kvpool_cli.replay.workload import Workload, WorkloadRequest

_DEFAULT_SIZE = 4_000_000


def assemble(name: str, rows: list[Row], *, block_tokens: int | None, time_unit: TimeUnit | None) -> Workload:
    size = block_size(rows, given=block_tokens)
    prompts = whole_prompts(rows, size)
    if all(prompt.tokens < size for prompt in prompts):
        raise BadTrace(f"it has no request of {size} tokens or more, so nothing could be cached.")
    unit = time_unit or unit_from_form(rows, size)
    start = min(prompt.timestamp for prompt in prompts)

    def arrival_ms(prompt: Prompt, unit: TimeUnit) -> float:
        return (prompt.timestamp - start) * unit.value + prompt.later_ms

    # Only delays make the order depend on the unit, and a trace that has them has a known one.
    prompts.sort(key=lambda prompt: arrival_ms(prompt, unit or TimeUnit.MILLISECONDS))
    tree = PrefixTree()
    chains = [tree.number(prompt.ids(size))[: prompt.tokens // size] for prompt in prompts]

    def read_in(unit: TimeUnit) -> Workload:
        requests = []
        for prompt, chain in zip(prompts, chains, strict=True):
            if len(chain):
                lookup_ms = round(arrival_ms(prompt, unit))
                requests.append(WorkloadRequest(lookup_ms, lookup_ms + prefill_ms(prompt.tokens), chain))
        return Workload(name, requests, tree.block_count, size, size, (_DEFAULT_SIZE,))

    if unit is None:
        unit = unit_from_traffic(rows, as_ms=read_in(TimeUnit.MILLISECONDS), as_seconds=read_in(TimeUnit.SECONDS))
    span_ms = round(arrival_ms(prompts[-1], unit))
    if span_ms > MAX_DAYS * DAY_MS:
        raise BadTrace(
            f"{rows[prompts[-1].position].place} comes more than {MAX_DAYS} days after "
            f"{rows[prompts[0].position].place}, if timestamps are {unit}. Give --time-unit, or split the trace."
        )
    return replace(read_in(unit), notes=_notes(prompts, unit, span_ms))


def _notes(prompts: list[Prompt], unit: TimeUnit, span_ms: int) -> tuple[str, ...]:
    notes = [f"Timestamps are read as {unit}, so the trace spans {span_ms / 1000:,.1f} s."]
    starts = [prompt.timestamp for prompt in prompts if not prompt.later_ms]
    if 1 < len(starts) < len(prompts) and len(set(starts)) == 1:
        notes.append(f"All {len(starts):,} sessions start at once. For fewer at a time, spread their timestamps.")
    return tuple(notes)
