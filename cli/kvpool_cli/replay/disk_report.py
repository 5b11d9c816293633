"""What a study's disks would cost in wear, on the workload's own clock. No I/O."""

import math
from collections.abc import Iterator

from kvpool_cli.replay.cases import Case, Study
from kvpool_common.api.defaults import DAY_SECONDS, DEFAULT_DRIVE_WRITES_PER_DAY
from kvpool_common.policy import POLICIES


def wear(study: Study, case: Case, *, bytes_per_token: int | None) -> dict[str, float]:
    """As a mean over the nodes, with no cap on writes."""
    workload = study.workload
    seconds = (max(r.save_ms for r in workload.requests) - min(r.lookup_ms for r in workload.requests)) / 1000
    tokens_per_second = case.outcome.counters.disk_written * workload.block_tokens / seconds
    figures = {"driveWritesPerDay": tokens_per_second * DAY_SECONDS / case.disk_tokens}
    if bytes_per_token:
        figures["diskWriteRate"] = tokens_per_second * bytes_per_token / study.topology.nodes
    return figures


def advice(study: Study, cases: list[Case], *, bytes_per_token: int | None) -> Iterator[str]:
    """About the best case that has a disk."""
    with_disk = [case for case in cases if case.disk_tokens and case.policy in POLICIES]
    if not with_disk:
        return
    best = max(with_disk, key=lambda case: case.outcome.hit_rate)
    figures = wear(study, best, bytes_per_token=bytes_per_token or study.workload.bytes_per_token)
    default = f"the default writeRate, which is {DEFAULT_DRIVE_WRITES_PER_DAY} drive writes a day"
    if figures["driveWritesPerDay"] <= DEFAULT_DRIVE_WRITES_PER_DAY or not best.outcome.counters.disk_hits:
        yield f"No write was held back, and {default}, would cost the best run no hits."
        return
    minutes = DAY_SECONDS / 60 * DEFAULT_DRIVE_WRITES_PER_DAY / figures["driveWritesPerDay"]
    traffic = f"more than {minutes:,.1f} minutes of this traffic a day"
    yield f"No write was held back. With {traffic}, {default}, would cost hits."
    if rate := figures.get("diskWriteRate"):
        yield f"All day long, the best run would need spec.disk.writeRate: {math.ceil(rate / (1 << 20))}Mi."
    else:
        yield "Give --bytes-per-token for the writeRate that it needs."
