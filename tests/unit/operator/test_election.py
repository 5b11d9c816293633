"""Two replicas, one Lease in memory, and a clock that the test moves."""

import asyncio

import pytest

from kvpool_operator.election import CALL_SECONDS, LEASE_SECONDS, ROUND_SECONDS, Election
from kvpool_operator.kube.api import ApiError
from tests.unit.operator.builders import FakeClock


class Cluster:
    def __init__(self):
        self.clock, self.stored, self.writes = FakeClock(), None, 0


class Replica:
    def __init__(self, name, cluster):
        self.cluster, self.is_cut_off, self.changes = cluster, False, []
        self.election = Election(
            self, namespace="ns", identity=name, on_change=self.changes.append, clock=cluster.clock
        )

    async def lease(self, namespace, name):
        if self.is_cut_off:
            self.cluster.clock.seconds += CALL_SECONDS
            raise TimeoutError
        found = self.cluster.stored
        await asyncio.sleep(0)  # so that another can read the same version
        return found

    async def write_lease(self, lease):
        if lease["metadata"].get("resourceVersion", "0") != str(self.cluster.writes):
            raise ApiError("modified", 409)
        self.cluster.writes += 1
        self.cluster.stored = lease | {"metadata": {"resourceVersion": str(self.cluster.writes)}}


def round_of(*replicas):
    """Return who leads afterwards."""

    async def at_once():
        await asyncio.gather(*(replica.election.take_turn() for replica in replicas))

    replicas[0].cluster.clock.seconds += ROUND_SECONDS
    asyncio.run(at_once())
    return [replica.election.is_leading for replica in replicas]


@pytest.fixture
def pair():
    cluster = Cluster()
    first, second = Replica("first", cluster), Replica("second", cluster)
    assert round_of(first, second) == [True, False]
    return first, second


def test_the_one_that_won_the_race_leads_for_as_long_as_it_renews(pair):
    for _ in range(3 * LEASE_SECONDS):
        round_of(*pair)

    assert [each.changes for each in pair] == [[True], []]


def test_one_that_resigns_is_succeeded_in_the_next_round(pair):
    first, second = pair
    asyncio.run(first.election.resign())

    assert (first.changes, round_of(second)) == ([True, False], [True])


def test_one_that_does_not_lead_resigns_nothing(pair):
    asyncio.run(pair[1].election.resign())

    assert round_of(pair[1]) == [False]


def test_a_dead_leader_is_succeeded_once_its_lease_has_stood_still_and_then_steps_down_if_it_wakes(pair):
    first, second = pair

    leads = [round_of(second)[0] for _ in range(LEASE_SECONDS)]

    assert LEASE_SECONDS <= leads.index(True) * ROUND_SECONDS < LEASE_SECONDS + ROUND_SECONDS
    assert round_of(first, second) == [False, True]


def test_a_leader_bears_one_lost_call_but_steps_down_before_its_lease_expires_and_then_is_cut_off(pair):
    first, _ = pair
    renewed = first.cluster.clock.seconds
    first.is_cut_off = True

    assert (round_of(first), round_of(first)) == ([True], [False])
    assert first.cluster.clock.seconds - renewed < LEASE_SECONDS
    assert not first.election.is_cut_off
    round_of(first)
    assert first.election.is_cut_off


@pytest.mark.parametrize("refused", ["lease", "write_lease"])
def test_a_replica_that_is_refused_its_lease_steps_down_but_goes_on_admitting_pods(pair, refused):
    async def refuse(*_):
        raise ApiError("forbidden", 403)

    first, _ = pair
    setattr(first, refused, refuse)

    leads = [round_of(first) for _ in range(LEASE_SECONDS)]

    assert (leads[-1], first.election.is_cut_off) == ([False], False)
