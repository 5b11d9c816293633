"""A study's results as tables, sentences and JSON. No I/O."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from kvpool_cli.replay import disk_report
from kvpool_cli.replay.cases import Bound, Case, Study
from kvpool_cli.replay.driver import Outcome
from kvpool_cli.replay.sizing import HIT_RATE_TOLERANCE, cheapest_near_best, spec_size
from kvpool_common.policy import POLICIES

Record = dict[str, Any]  # one case, as --json prints it

_BASELINE_POLICY = "lru"


class _Figure(NamedTuple):
    title: str
    pattern: str
    value: Callable[[Record], float | None]
    compared: bool = True  # with the baseline's, in percent


_FIGURES = [
    _Figure("Hit rate", "{:.1%}", lambda r: r["hitRate"], compared=False),
    _Figure("Final average redundancy", "{:.4f}", lambda r: r["redundancy"]["final"]),
    _Figure("Mean redundancy, whole run", "{:.4f}", lambda r: r["redundancy"]["mean"]),
    _Figure("Mean redundancy, last 20%", "{:.4f}", lambda r: r["redundancy"]["tail"]),
    _Figure("Final blocks with 4 or more owners", "{:,}", lambda r: r["redundancy"]["byOwners"]["4+"]),
    _Figure("Final owner records", "{:,}", lambda r: r["redundancy"]["ownerRecords"]),
    _Figure("Evicted blocks", "{:,}", lambda r: r["evicted"]),
    _Figure("Blocks fetched from peers", "{:,}", lambda r: r["fetched"]),
    _Figure(
        "Bytes fetched from peers", "{:,.2f} GB", lambda r: r["fetchedBytes"] / 1e9 if "fetchedBytes" in r else None
    ),
    _Figure("Missed blocks", "{:,}", lambda r: r["missed"]),
]


def format_tokens(amount: int) -> str:
    """Write an amount as --tokens takes it, with no digit lost that matters: 4M, 11.008M, 512k."""
    scale, suffix = next(unit for unit in ((10**9, "G"), (10**6, "M"), (10**3, "k"), (1, "")) if amount >= unit[0])
    return f"{amount / scale:.10g}{suffix}"


def format_seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.10g} s"


def records(study: Study, cases: list[Case], *, bytes_per_token: int | None) -> list[Record]:
    return [_record(study, case, bytes_per_token) for case in cases]


def heading(study: Study, *, bytes_per_token: int | None) -> Iterator[str]:
    workload = study.workload
    yield f"{workload.name}: {len(workload.requests):,} requests on {study.topology}, {study.routing} routing"
    yield f"Corpus SHA-256: {workload.sha256}"
    if workload.counted_tokens != workload.block_tokens:
        yield (
            f"Blocks are coarse: each has {workload.block_tokens} tokens, and counts below as "
            f"{workload.block_tokens // workload.counted_tokens} blocks of {workload.counted_tokens}."
        )
    else:
        yield f"Blocks have {workload.block_tokens} tokens."
    yield from workload.notes
    if study.disk_sizes[0]:
        yield f"The nodes have {format_tokens(study.disk_sizes[0])} tokens of disk in all."
    per_token = bytes_per_token or workload.bytes_per_token
    if len(study.sizes) == 1 and per_token:
        yield f"Bytes fetched are those of a model with {per_token:,} bytes a token."


def table(results: list[Record]) -> Table:
    """One size gets every figure, a policy a column. Several sizes get the main figures, a case a line."""
    return _by_size(results) if len({result["tokens"] for result in results}) > 1 else _in_full(results)


def rollout_heading(study: Study) -> str:
    assert study.rollout is not None
    at_ms, every_ms, surge = study.rollout
    order = "with a surge: each new one joins first" if surge else "with no surge: each old one leaves first"
    text = f"A rollout from {format_seconds(at_ms)} on replaces a sidecar every {format_seconds(every_ms)}, {order}."
    return f"{text} Its disk ends with it, as an emptyDir does." if study.disk_sizes[0] else text


def rollout_table(results: list[Record]) -> Table:
    """Each case gets a line for each of its three runs."""
    layout = _empty_table("Tokens", "Policy", "Rollout", "Hit rate", "Hits lost", "Handed over")
    for result in results:
        if rollout := result.get("rollout"):
            without, handed = rollout["withoutHandOver"], rollout["withHandOver"]
            lost = f"{handed['hitsLost']:,}"
            if without["hitsLost"] > 0:
                lost += f" ({handed['hitsLost'] / without['hitsLost']:.1%})"
            layout.add_section()
            layout.add_row(format_tokens(result["tokens"]), result["policy"], "none", f"{result['hitRate']:.2%}")
            layout.add_row("", "", "without hand-over", f"{without['hitRate']:.2%}", f"{without['hitsLost']:,}")
            layout.add_row("", "", "with hand-over", f"{handed['hitRate']:.2%}", lost, f"{handed['handedOver']:,}")
    return layout


def disk_table(results: list[Record]) -> Table:
    """Each case with a disk gets a line."""
    rates = ["Writes a pod"] if any("diskWriteRate" in result for result in results) else []
    layout = _empty_table("Tokens", "Disk", "Policy", "Hit rate", "Disk hits", "Written", *rates, "Drive writes a day")
    for result in results:
        if result["diskTokens"]:
            cells = [format_tokens(result["tokens"]), format_tokens(result["diskTokens"]), result["policy"]]
            cells.append(f"{result['hitRate']:.1%}")
            if "driveWritesPerDay" in result:
                cells += [f"{result['diskHits']:,}", f"{result['diskWritten']:,}"]
                cells += [f"{result['diskWriteRate'] / 1e6:,.1f} MB/s" for _ in rates]
                cells.append(f"{result['driveWritesPerDay']:,.1f}")
            layout.add_row(*cells)
    return layout


def advice(study: Study, cases: list[Case], *, bytes_per_token: int | None) -> Iterator[str]:
    best = study.workload.best_hit_rate
    yield f"Unlimited memory would hit {best:.1%}."
    pick = cheapest_near_best(cases)
    if len(study.sizes) > 1 and pick:
        size = f"{format_tokens(pick.tokens)} tokens"
        if bytes_per_token:
            size += (
                f" (spec.size: {spec_size(pick.tokens, nodes=study.topology.nodes, bytes_per_token=bytes_per_token)})"
            )
        yield f"Cheapest within a point of the best run: {pick.policy} with {size}."
        if max(case.outcome.hit_rate for case in cases if case.policy in POLICIES) < best - HIT_RATE_TOLERANCE:
            yield "More memory than you tried would hit more."
    disks = " and the disks" if study.disk_sizes[0] else ""
    bounds = [str(policy) for policy in study.policies if isinstance(policy, Bound)]
    if bounds:
        yield f"For comparison only, one cache with the memory{disks} of all nodes: {', '.join(bounds)}."


def _record(study: Study, case: Case, bytes_per_token: int | None) -> Record:
    workload, outcome = study.workload, case.outcome
    scale = workload.block_tokens // workload.counted_tokens
    hits, missed, fetched, evicted, disk_hits, disk_written = (count * scale for count in outcome.counters)
    record: Record = {
        "policy": str(case.policy),
        "tokens": case.tokens,
        "blockTokens": workload.counted_tokens,
        "blocks": hits + missed,
        "missed": missed,
        "fetched": fetched,
        "evicted": evicted,
        "hitRate": outcome.hit_rate,
        "diskTokens": case.disk_tokens,
        "diskHits": disk_hits,
        "diskWritten": disk_written,
        "redundancy": {
            "final": outcome.final.average,
            "tail": outcome.tail_redundancy,
            "mean": outcome.mean_redundancy,
            "ownerRecords": outcome.final.owner_records * scale,
            "byOwners": {owners: blocks * scale for owners, blocks in outcome.final.by_owners.items()},
        },
        "corpusSha256": workload.sha256,
    }
    per_token = bytes_per_token or workload.bytes_per_token
    if per_token:
        record["fetchedBytes"] = fetched * workload.counted_tokens * per_token
    if case.disk_tokens and case.policy in POLICIES:
        record |= disk_report.wear(study, case, bytes_per_token=per_token)
    if bytes_per_token:
        record["specSize"] = spec_size(case.tokens, nodes=study.topology.nodes, bytes_per_token=bytes_per_token)
    if study.rollout and case.rollout:
        record["rollout"] = {
            "atSeconds": study.rollout.at_ms / 1000,
            "everySeconds": study.rollout.every_ms / 1000,
            "surge": study.rollout.surge,
            "withoutHandOver": _rollout_record(case.rollout.without_hand_over, undisturbed=outcome, scale=scale),
            "withHandOver": _rollout_record(case.rollout.with_hand_over, undisturbed=outcome, scale=scale),
        }
    return record


def _rollout_record(outcome: Outcome, *, undisturbed: Outcome, scale: int) -> Record:
    return {
        "hitRate": outcome.hit_rate,
        "hitsLost": (undisturbed.counters.hits - outcome.counters.hits) * scale,
        "handedOver": outcome.handed_over * scale,
    }


def _in_full(results: list[Record]) -> Table:
    corner = f"With {format_tokens(results[0]['tokens'])} tokens"
    layout = _empty_table(corner, *(result["policy"] for result in results))
    baseline = next((result for result in results if result["policy"] == _BASELINE_POLICY), None)
    for figure in _FIGURES:
        if figure.value(results[0]) is not None:
            layout.add_row(figure.title, *(_cell(figure, result, baseline) for result in results))
    if "specSize" in results[0]:
        layout.add_row("spec.size", *(result["specSize"] for result in results))
    return layout


def _cell(figure: _Figure, result: Record, baseline: Record | None) -> str:
    """Write a figure. For a real policy, add how it differs from the baseline's."""
    value = figure.value(result) or 0
    text = figure.pattern.format(value)
    before = figure.value(baseline) if baseline else None
    if before and figure.compared and result is not baseline and result["policy"] in POLICIES:
        text += f" ({value / before - 1:+.1%})"
    return text


def _by_size(results: list[Record]) -> Table:
    sized = ["spec.size"] if "specSize" in results[0] else []
    layout = _empty_table("Tokens", *sized, "Policy", "Hit rate", "Missed", "Fetched", "Evicted", "Redundancy")
    for earlier, result in zip([None, *results], results, strict=False):
        size = [format_tokens(result["tokens"]), *(result["specSize"] for _ in sized)]
        if earlier and earlier["tokens"] == result["tokens"]:
            size = [""] * len(size)
        else:
            layout.add_section()
        counts = (f"{result[name]:,}" for name in ("missed", "fetched", "evicted"))
        redundancy = f"{result['redundancy']['tail']:.2f}"
        layout.add_row(*size, result["policy"], f"{result['hitRate']:.1%}", *counts, redundancy)
    return layout


def _empty_table(first: str, *others: str) -> Table:
    layout = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    layout.add_column(first, overflow="fold")
    for title in others:
        layout.add_column(title, justify="left" if title in ("Policy", "Rollout") else "right", overflow="fold")
    return layout
