import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from kvpool_operator.kube.api import ApiError
from kvpool_operator.missing_sidecars import MissingSidecars
from tests.unit.operator.builders import moment, pod

BARE = pod("bare", sidecar=False, resourceVersion="7")


@pytest.fixture
def api():
    ending = pod("ending", sidecar=False, deletionTimestamp=moment(0))
    return Mock(turn=asyncio.Semaphore(), pods=AsyncMock(return_value=[pod("a"), BARE, ending]))


def counted(missing):
    asyncio.run(missing.count())
    return missing.counts


def test_nothing_is_read_while_every_pod_has_its_sidecar(api):
    missing = MissingSidecars(api)
    missing.pod_changed(pod("a", resourceVersion="6"))

    assert (counted(missing), api.pods.call_count) == ({}, 0)


def test_a_running_pod_without_one_counts_until_it_is_gone_even_if_no_watch_says_so(api):
    missing = MissingSidecars(api)
    missing.pod_changed(BARE)
    assert counted(missing) == {("llm", "chat"): 1}
    api.pods.assert_called_once_with("llm", "chat", not_older_than=7)

    api.pods.return_value = []
    missing.distrust()

    assert counted(missing) == {}


def test_a_read_that_fails_is_made_again(api):
    missing = MissingSidecars(api)
    missing.pod_changed(BARE)
    api.pods.side_effect = [ApiError("timed out"), [BARE]]

    assert counted(missing) == {}
    assert counted(missing) == {("llm", "chat"): 1}
