"""Count the labelled pods that run without a sidecar, also those whose pool does not exist.

As in a reconciler, the watch only says what to read again. While every pod has its sidecar, nothing is read.
"""

import asyncio
import logging

from kvpool_operator.injection.pod_settings import has_sidecar
from kvpool_operator.kube import names
from kvpool_operator.kube.api import ApiError, KubeApi
from kvpool_operator.kube.models import Pod
from kvpool_operator.reconciler import PASS_SECONDS, RESYNC_SECONDS
from kvpool_operator.status.rollouts import running

log = logging.getLogger(__name__)


class MissingSidecars:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self.counts: dict[tuple[str, str], int] = {}  # by namespace and pool
        self._stale: dict[tuple[str, str], int] = {}  # with the version that the next read must not be older than

    def pod_changed(self, pod: Pod) -> None:
        if not has_sidecar(pod):
            key = pod.metadata.namespace, pod.metadata.labels.get(names.POOL_LABEL, "")
            self._stale[key] = max(self._stale.get(key, 0), int(pod.metadata.resource_version))

    async def run(self) -> None:
        while True:
            for _ in range(RESYNC_SECONDS // PASS_SECONDS):
                await self.count()
                await asyncio.sleep(PASS_SECONDS)
            self.distrust()

    def distrust(self) -> None:
        """A broken watch may have lost a pod's deletion."""
        self._stale = dict.fromkeys(self.counts, 0) | self._stale

    async def count(self) -> None:
        for key in list(self._stale):
            version = self._stale.pop(key)
            try:
                async with self._api.turn:
                    pods = await self._api.pods(*key, not_older_than=version)
            except ApiError as error:  # the election has said that the API server is away
                log.debug("Cannot count the pods of %s/%s: %s", *key, error)
                self._stale.setdefault(key, version)
                continue
            if count := sum(not has_sidecar(pod) for pod in running(pods, [])):
                self.counts[key] = count
            else:
                self.counts.pop(key, None)
