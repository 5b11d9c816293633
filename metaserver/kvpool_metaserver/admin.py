"""The metaserver's admin API and metrics."""

import math
from collections.abc import Iterator

from fastapi import FastAPI
from prometheus_client import Metric

from kvpool_common.api.hand_over import HandOver
from kvpool_common.api.roles import Role
from kvpool_common.api.sizing import Sizing
from kvpool_common.api.status import MemberStatus, Redundancy
from kvpool_common.api.upgrades import meant_to_share
from kvpool_common.serving.admin import admin_app, counter, gauge
from kvpool_metaserver.directory.hand_overs import HandOverSummary
from kvpool_metaserver.service import DirectoryService
from kvpool_metaserver.sizing.advice import DISK_FACTORS


def metaserver_app(service: DirectoryService) -> FastAPI:
    def redundancy() -> Redundancy:
        found = service.redundancy()
        return Redundancy(policy=service.policy, average=found.average, **found._asdict())

    def members() -> list[MemberStatus]:
        return service.statuses()

    def hand_overs() -> list[HandOver]:
        return service.hand_overs().latest

    def metrics() -> Iterator[Metric]:
        yield from _metrics(redundancy(), members())
        yield counter(
            "shed_queries", "Queries that were answered with no owners, for lack of time.", service.shed_queries
        )
        yield from _hand_over_metrics(service.hand_overs())
        yield from _sizing_metrics(service.sizer.sizing())

    app = admin_app("metaserver", unready=lambda: None, metrics=metrics)
    app.get("/v1/redundancy", summary="How many copies the pool holds of its blocks")(redundancy)
    app.get("/v1/members", summary="The live sidecars")(members)
    app.get("/v1/hand-overs", summary="What the latest sidecars to leave handed over, and lost")(hand_overs)
    app.get("/v1/sizing", summary="The hit rate with more or less memory or disk")(service.sizer.sizing)
    return app


def _metrics(redundancy: Redundancy, members: list[MemberStatus]) -> Iterator[Metric]:
    by_role = {role.value: sum(member.role is role for member in members) for role in Role}
    fingerprints = max(
        (len({each.fingerprint for each in group} - {""}) for group in meant_to_share(members)), default=0
    )
    yield gauge("members", "Live sidecars.", by_role, by="role")
    yield gauge("fingerprints", "Distinct fingerprints, less those that an upgrade explains.", fingerprints)
    yield gauge("directory_blocks", "Distinct blocks, by how many members hold them.", redundancy.by_owners, "owners")
    yield gauge("owner_records", "Copies of blocks, over all members.", redundancy.owner_records)
    yield gauge("redundancy", "Copies per distinct block.", redundancy.average)


def _sizing_metrics(sizing: Sizing) -> Iterator[Metric]:
    def known(rates: dict[str, float | None]) -> dict[str, float]:
        return {label: math.nan if rate is None else rate for label, rate in rates.items()}

    by_factor = {f"{point.memory_factor:g}": point.hit_rate for point in sizing.points} | {"unlimited": sizing.ceiling}
    on_disk = {point.disk_factor: point.hit_rate for point in sizing.disk_points}
    by_disk = {f"{factor:g}": on_disk.get(factor) for factor in DISK_FACTORS}
    by_policy = {"current": sizing.measured_hit_rate, "keeper": sizing.keeper_hit_rate}
    yield gauge("sizing_hit_rate", "Of the last five minutes, with other memory.", known(by_factor), "memory_factor")
    yield gauge("sizing_disk_hit_rate", "Of the same, with other disks.", known(by_disk), "disk_factor")
    yield gauge("write_rate_costs_hits", "1 while the disks' write rate lowers it.", sizing.write_rate_costs_hits)
    yield gauge("policy_hit_rate", "Of the same, and under keeper if that would gain.", known(by_policy), "policy")


def _hand_over_metrics(summary: HandOverSummary) -> Iterator[Metric]:
    yield counter("hand_over_blocks", "Last copies of the sidecars that have left.", summary.blocks, by="outcome")
    yield counter("hand_over_bytes", "The same, in bytes.", summary.bytes, by="outcome")
    yield gauge(
        "hand_over_grace_seconds_needed",
        "The grace period that would have saved what the last hour's hand-overs had no time for.",
        summary.grace_seconds_needed,
    )
