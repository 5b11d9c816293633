from unittest.mock import Mock

import numpy as np
import pytest

from kvpool_cli.replay import belady
from kvpool_cli.replay.cases import Bound, Study, simulate_cases
from kvpool_cli.replay.driver import Counters, Outcome, play
from kvpool_cli.replay.simulated import SimulatedCluster
from kvpool_cli.replay.topology import Route, Routing, Topology
from kvpool_cli.replay.workload import Workload, WorkloadRequest
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import RedundancyCounts
from tests.unit.cli.reference import ReferenceCluster
from tests.unit.cli.support import chatty_prompts, workload_of

CHATS = workload_of(*chatty_prompts(300))


def study_of(workload, topology, policy, *, blocks):
    return Study(workload, Topology.parse(topology), Routing.ROUND_ROBIN, [blocks * 512], [policy])


def outcome_of(*arguments, **size):
    (case,) = simulate_cases(study_of(*arguments, **size), lambda: None)
    return case.outcome


@pytest.mark.parametrize("policy", ["lru", "two-class", "keeper"])
@pytest.mark.parametrize("topology", ["2P2D", "1P3D", "4mixed"])
def test_the_simulation_agrees_with_a_plain_model_of_the_rules(topology, policy):
    study = study_of(CHATS, topology, policy, blocks=280)

    (case,) = simulate_cases(study, lambda: None)

    expected = play(CHATS, study.routes, ReferenceCluster(study.topology, slots=70, policy=policy))
    assert case.outcome.hit_rate < CHATS.best_hit_rate - 0.05, "the pool should be too small"
    assert case.outcome.counters == expected.counters
    assert case.outcome.samples == expected.samples


def test_with_too_little_memory_each_policy_hits_more_than_the_last():
    order = ["lru", "two-class", "keeper", *Bound]
    rates = [outcome_of(CHATS, "2P2D", policy, blocks=280).hit_rate for policy in order]

    assert rates == sorted(set(rates))


@pytest.mark.parametrize("policy", [*POLICIES, *Bound])
def test_with_any_amount_of_memory_only_first_uses_miss(policy):
    outcome = outcome_of(CHATS, "2P2D", policy, blocks=10**15)

    assert (outcome.counters.missed, outcome.counters.evicted) == (CHATS.block_count, 0)
    assert outcome.hit_rate == CHATS.best_hit_rate


def test_belady_keeps_what_is_needed_soonest_where_lru_keeps_nothing_of_use():
    cycle = workload_of(*[[0], [1], [2]] * 3)

    assert outcome_of(cycle, "1P1D", Bound.GLOBAL_LRU, blocks=2).counters == Counters(0, 9, 0, 7)
    assert outcome_of(cycle, "1P1D", Bound.BELADY, blocks=2).counters == Counters(3, 6, 0, 4)


def test_belady_evicts_the_same_from_a_shortlist_as_from_all_blocks(monkeypatch):
    from_all = outcome_of(CHATS, "1mixed", Bound.BELADY, blocks=100)
    monkeypatch.setattr(belady, "_SHORTLIST_BLOCKS", 3)

    assert outcome_of(CHATS, "1mixed", Bound.BELADY, blocks=100) == from_all
    assert from_all.hit_rate < CHATS.best_hit_rate, "blocks that are used again should have to go too"


def test_belady_gives_up_the_tail_of_a_prompt_before_its_head():
    assert outcome_of(workload_of([0, 1, 2], [3], [0, 1, 2]), "1mixed", Bound.BELADY, blocks=3).counters.hits == 2


@pytest.mark.parametrize("policy", [*POLICIES, *Bound])
def test_a_prompt_longer_than_the_memory_keeps_its_head(policy):
    assert outcome_of(workload_of(*[[0, 1, 2, 3]] * 2), "1mixed", policy, blocks=3).counters.hits == 3


def test_a_listed_peer_that_has_evicted_the_block_is_passed_over():
    cluster = SimulatedCluster(workload_of([0, 1]), Topology(3).roles, slots=1, policy="lru")
    cluster.save(0, np.array([0]))
    cluster.save(1, np.array([0]))
    cluster.settle()
    cluster.save(0, np.array([1]))

    cluster.load(2, np.array([0]))

    assert cluster.counters()[:3] == (1, 0, 1)


@pytest.mark.parametrize(
    ("decode_share", "steps"),
    [
        (None, [("load", 0, [0, 1]), ("save", 0, [0, 1]), ("demote", 0, [1]), ("save", 1, [0, 1, 2])]),
        (1e-9, [("load", 0, [0, 1]), ("save", 0, [0, 1]), ("demote", 0, [1]), ("save", 1, [2])]),
        (1.0, [("load", 0, [0, 1]), ("save", 1, [0, 1, 2])]),
    ],
)
def test_the_driver_does_what_the_two_engines_of_a_request_do(decode_share, steps):
    workload = Workload("one", [WorkloadRequest(0, 100, np.array([0, 1]), np.array([2]))], 3, 512, 512, ())
    cluster = Mock(**{"decode_share.return_value": decode_share, "save.return_value": np.array([1])})

    play(workload, [Route(0, 1)], cluster)

    assert [(name, on[0], on[1].tolist()) for name, on, _ in cluster.method_calls if len(on) == 2] == steps


def test_means_leave_out_empty_samples_and_the_tail_is_the_last_fifth():
    outcome = Outcome(Counters(1, 1, 0, 0), RedundancyCounts(1, 9, {}), [0, 0, 1, 1, 1, 1, 2, 2, 3, 5])

    assert (outcome.mean_redundancy, outcome.tail_redundancy) == (2, 4)
