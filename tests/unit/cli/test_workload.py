import pytest

from kvpool_cli.replay.topology import Routing, Topology, route
from kvpool_cli.replay.workload import multi_turn
from tests.unit.cli.support import workload_of


def test_multi_turn_is_the_published_workload():
    workload = multi_turn()
    requests = workload.requests

    assert len(requests) == 512 * 8
    assert {len(request.prompt) * 128 for request in requests} == {8192 + turn * (8192 + 128) for turn in range(8)}
    assert {len(request.answer) * 128 for request in requests} == {128}
    assert len({request.prompt[0] for request in requests}) == 512
    assert workload.prompt_blocks * (1 - workload.best_hit_rate) * 8 == pytest.approx(2_125_824)
    assert len(requests) / max(request.save_ms for request in requests) * 1000 == pytest.approx(1.226, rel=0.03)
    assert workload.sha256 == "63ba3418b300326edb9145904c586fc0a9c1f2ea28c25ae64bc5f9671ba8c336"


def test_round_robin_turns_each_side_by_itself():
    routes = route(workload_of(*[[0]] * 4), Topology.parse("2P3D"), Routing.ROUND_ROBIN)

    assert routes == [(0, 2), (1, 3), (0, 4), (1, 2)]


def test_affine_routing_follows_the_longest_prefix_and_else_the_least_load():
    workload = workload_of([0, 1], [5, 6], [5, 6, 7], [0, 2], [5, 6, 7, 8], [9])

    routes = route(workload, Topology.parse("2mixed"), Routing.AFFINE)

    assert routes == [(prefill, None) for prefill in (0, 1, 1, 0, 1, 0)]


def test_affine_routing_gives_way_at_sixteen_requests_ahead():
    routes = route(workload_of(*[[0]] * 17), Topology.parse("2mixed"), Routing.AFFINE)

    assert [prefill for prefill, _ in routes] == [0] * 16 + [1]


@pytest.mark.parametrize(("typed", "meant"), [("2p6d", "2P6D"), (" 4 Mixed", "4mixed"), ("1P1D", "1P1D")])
def test_a_topology_may_be_typed_loosely(typed, meant):
    assert str(Topology.parse(typed)) == meant
