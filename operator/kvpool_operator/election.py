"""Choose the one replica that reconciles, by a Kubernetes Lease.

The holder renews the Lease every few seconds. The others take it once it has stood still for its whole duration by
their own clocks, so no two clocks are compared. A holder that stops hands it back, and is succeeded at once.

kopf's peering needs a CRD of its own. The `kubernetes` package's elector never hands a Lease back, and leads on while
a renewal hangs.

Invariant: a holder that cannot renew steps down before another may take over. One that was frozen may wake up late,
which is why a status is written with a version check.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Json
from kvpool_operator.reconciler import SystemClock

LEASE_SECONDS = 15
ROUND_SECONDS = 2
CALL_SECONDS = 4
PATIENCE_SECONDS = LEASE_SECONDS - ROUND_SECONDS - CALL_SECONDS - 1  # the next round may end that much later

log = logging.getLogger(__name__)


class Election:
    def __init__(
        self, api: KubeApi, *, namespace: str, identity: str, on_change: Callable[[bool], None], clock: SystemClock
    ) -> None:
        self._api, self._namespace, self._identity = api, namespace, identity
        self._on_change, self._clock = on_change, clock
        self.is_leading = False
        self._answered_at = clock.monotonic()  # when the last round began that the API server answered in full
        self._heard_at = self._answered_at  # when it last said anything, if only a refusal
        self._seen_version, self._seen_at = "", 0.0

    @property
    def is_cut_off(self) -> bool:
        return self._clock.monotonic() - self._heard_at > LEASE_SECONDS

    async def run(self) -> None:
        try:
            while True:
                await self.take_turn()
                await self._clock.sleep(ROUND_SECONDS)
        finally:
            await self.resign()

    async def take_turn(self) -> None:
        began = self._clock.monotonic()
        try:
            async with asyncio.timeout(CALL_SECONDS):
                holds = await self._take_or_renew()
            self._answered_at = began
        except (ApiError, TimeoutError) as error:
            holds = self.is_leading and self._clock.monotonic() - self._answered_at < PATIENCE_SECONDS
            if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:  # admitting pods needs no Lease
                self._heard_at = self._clock.monotonic()
            lost_a_race = isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT
            if not lost_a_race and began - self._answered_at < PATIENCE_SECONDS:  # and then no more
                log.warning("Cannot read or write the Lease %s: %s", names.OPERATOR, str(error) or "timed out")
        self._set_leading(holds)

    async def resign(self) -> None:
        self._set_leading(False)
        with suppress(ApiError, TimeoutError):  # then it expires
            async with asyncio.timeout(CALL_SECONDS):
                lease = await self._api.lease(self._namespace, names.OPERATOR)
                if lease and _holder(lease) == self._identity:
                    await self._api.write_lease(lease | {"spec": {}})

    async def _take_or_renew(self) -> bool:
        lease = await self._api.lease(self._namespace, names.OPERATOR) or {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": names.OPERATOR, "namespace": self._namespace},
        }
        self._heard_at = self._clock.monotonic()
        if _holder(lease) not in ("", self._identity):
            if (version := lease["metadata"]["resourceVersion"]) != self._seen_version:
                self._seen_version, self._seen_at = version, self._clock.monotonic()
            if self._clock.monotonic() - self._seen_at < LEASE_SECONDS:
                return False
        now = datetime.fromtimestamp(self._clock.time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        await self._api.write_lease(lease | {"spec": spec})
        return True

    def _set_leading(self, leading: bool) -> None:
        if leading != self.is_leading:
            self.is_leading = leading
            log.info("This replica reconciles now." if leading else "This replica no longer reconciles.")
            self._on_change(leading)


def _holder(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
