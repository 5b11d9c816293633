"""The metaserver's admin API and metrics."""

from collections.abc import Iterator

from fastapi import FastAPI
from prometheus_client import Metric

from kvpool_common.api.roles import Role
from kvpool_common.api.status import MemberStatus, Redundancy
from kvpool_common.api.upgrades import meant_to_share
from kvpool_common.serving.admin import admin_app, gauge
from kvpool_metaserver.service import DirectoryService


def metaserver_app(service: DirectoryService) -> FastAPI:
    def redundancy() -> Redundancy:
        found = service.redundancy()
        return Redundancy(policy=service.policy, average=found.average, **found._asdict())

    def members() -> list[MemberStatus]:
        return service.statuses()

    app = admin_app("metaserver", unready=lambda: None, metrics=lambda: _metrics(redundancy(), members()))
    app.get("/v1/redundancy", summary="How many copies the pool holds of its blocks")(redundancy)
    app.get("/v1/members", summary="The live sidecars")(members)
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
