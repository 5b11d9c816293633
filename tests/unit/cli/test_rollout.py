import numpy as np
import pytest

from kvpool_cli.replay.driver import Counters, play
from kvpool_cli.replay.rollout import Rollout
from kvpool_cli.replay.simulated import SimulatedCluster
from kvpool_cli.replay.topology import Route, Topology
from kvpool_common.policy import POLICIES
from tests.unit.cli.support import chatty_prompts, results, run, trace_text, workload_of

ROLLOUT = "--rollout-at", "1m", "--rollout-every", "2.5"


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace").write_text(trace_text(chatty_prompts(100)))
    return tmp_path / "trace"


@pytest.mark.parametrize(("topology", "surge"), [("4mixed", True), ("2P2D", True), ("4mixed", False)])
def test_with_room_to_spare_a_hand_over_saves_every_hit(trace, topology, surge):
    flags = [] if surge else ["--no-surge"]

    found = results(trace, "--topology", topology, "--policy", ",".join(POLICIES), *ROLLOUT, *flags)

    for result in found.values():
        rollout = result["rollout"]
        assert (rollout["atSeconds"], rollout["everySeconds"], rollout["surge"]) == (60, 2.5, surge)
        assert rollout["withoutHandOver"]["hitsLost"] > 50
        assert rollout["withoutHandOver"]["handedOver"] == rollout["withHandOver"]["hitsLost"] == 0
        assert rollout["withHandOver"]["hitRate"] == result["hitRate"]


@pytest.mark.parametrize(("flags", "lost", "handed_over"), [([], 0, 3), (["--no-surge"], 3, 0)])
def test_a_single_replica_needs_a_surge(tmp_path, flags, lost, handed_over):
    (tmp_path / "trace").write_text(trace_text([[1, 2, 3]] * 2))

    choices = "--topology", "1mixed", "--policy", "lru", "--rollout-at", "1s", *flags
    (result,) = results(tmp_path / "trace", *choices).values()

    assert result["rollout"]["withoutHandOver"] == {"hitRate": 0, "hitsLost": 3, "handedOver": 0}
    assert result["rollout"]["withHandOver"] == {"hitRate": (3 - lost) / 6, "hitsLost": lost, "handedOver": handed_over}


def test_a_rollout_adds_to_the_output_and_changes_none_of_it(trace):
    choices = trace, "--tokens", "100k", "--policy", "keeper,belady"
    plain, rolled = results(*choices), results(*choices, *ROLLOUT)
    without, handed = (rolled["keeper", 100_000]["rollout"][name] for name in ("withoutHandOver", "withHandOver"))

    before, after = run(*choices).stdout, run(*choices, *ROLLOUT).stdout

    del rolled["keeper", 100_000]["rollout"]
    assert rolled == plain
    assert after.startswith(before)
    rows = [" ".join(line.split()) for line in after.removeprefix(before).splitlines() if line.strip(" ─")]
    share = handed["hitsLost"] / without["hitsLost"]
    assert rows == [
        "A rollout from 60 s on replaces a sidecar every 2.5 s, with a surge: each new one joins first.",
        "Tokens Policy Rollout Hit rate Hits lost Handed over",
        f"100k keeper none {plain['keeper', 100_000]['hitRate']:.2%}",
        f"without hand-over {without['hitRate']:.2%} {without['hitsLost']}",
        f"with hand-over {handed['hitRate']:.2%} {handed['hitsLost']} ({share:.1%}) {handed['handedOver']}",
    ]


def test_variables_can_describe_the_rollout(trace, monkeypatch):
    for name, value in {"ROLLOUT_AT": "0.01h", "ROLLOUT_EVERY": "0", "NO_SURGE": "true"}.items():
        monkeypatch.setenv(f"KVPOOL_{name}", value)

    (result,) = results(trace, "--policy", "lru").values()

    assert {"atSeconds": 36, "everySeconds": 0, "surge": False}.items() <= result["rollout"].items()


def test_a_full_pool_keeps_the_newest_blocks_whichever_node_has_counted_more_uses():
    cluster = SimulatedCluster(workload_of([0, 1, 2, 3]), Topology(2).roles, slots=2, policy="lru")
    for now_ms, node, block in [*[(1, 1, 0)] * 9, (2, 0, 1), (3, 1, 2), (4, 0, 3)]:
        cluster.advance(now_ms)
        cluster.save(node, np.array([block]))

    assert cluster.replace(0, surge=False) == 1

    cluster.load(0, np.array([3, 2]))
    assert cluster.counters().hits == 2


def test_what_departed_nodes_have_counted_is_kept():
    workload = workload_of([0], [0], [1], [2])
    cluster = SimulatedCluster(workload, Topology(2).roles, slots=1, policy="lru", hand_over=False)
    routes = [Route(node, None) for node in (0, 1, 1, 0)]

    outcome = play(workload, routes, cluster, replacements=Rollout(2500, 0, surge=True).replacements(cluster, 2))

    assert outcome.counters == Counters(1, 3, 1, 1)
    assert outcome.final.owner_records == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rollout-at", "-1"], "'-1' is not a length of time"),
        (["--rollout-at", "1m30s"], "one number and its unit, such as 90s"),
        (["--rollout-at", "1m", "--rollout-every", "nan"], "'--rollout-every'"),
        (["--rollout-every", "0"], "--rollout-every describes a rollout. Say when"),
        (["--no-surge"], "--no-surge describes a rollout. Say when"),
        (["--rollout-at", "10"], "its last sidecar at 190 s, but the last request comes at 99 s"),
        ([*ROLLOUT, "--policy", "belady"], "A bound has no sidecars"),
        (["--rollout-at", "0", "--rollout-every", "0", "--topology", "1024mixed"], "a surge adds one"),
    ],
)
def test_a_rollout_that_cannot_be_played_is_refused_with_its_cause(trace, arguments, message):
    refused = run(trace, *arguments)

    assert (refused.exit_code != 0, refused.stdout) == (True, "")
    assert message in refused.stderr.splitlines()[-1]
