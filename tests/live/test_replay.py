import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness.support import eventually
from kvpool.protocol.layout import size_for
from kvpool_cli.commands.replay import command as replay
from kvpool_cli.replay.live import BLOCK_BYTES, LiveCluster
from kvpool_cli.replay.live_nodes import LiveNodes, ReplayFailed
from kvpool_common.api.roles import Role
from tests.unit.cli.support import chatty_prompts, results, trace_text, workload_of


@pytest.mark.timeout(600)
def test_live_daemons_give_the_simulated_figures_under_every_policy(tmp_path):
    (tmp_path / "trace").write_text(trace_text(chatty_prompts(100)))
    choices = tmp_path / "trace", "--tokens", "100k", "--policy", "keeper,lru,two-class"

    live, simulated = results(*choices, command=replay), results(*choices)

    assert list(live) == list(simulated)
    for case, expected in simulated.items():  # a sidecar picks at random among equally good peers
        assert live[case]["blocks"] == expected["blocks"]
        assert live[case]["hitRate"] == pytest.approx(expected["hitRate"], abs=0.05)
        for figure in ("fetched", "evicted"):
            assert live[case][figure] == pytest.approx(expected[figure], rel=0.25)
        assert live[case]["redundancy"]["mean"] == pytest.approx(expected["redundancy"]["mean"], rel=0.1)
    assert live["keeper", 100_000]["hitRate"] > live["lru", 100_000]["hitRate"] + 0.1


@pytest.mark.timeout(600)
def test_a_live_rollout_costs_what_the_simulated_one_does(tmp_path):
    (tmp_path / "trace").write_text(trace_text(chatty_prompts(100)))
    rollout = "--rollout-at", "60s", "--rollout-every", "5s"
    choices = tmp_path / "trace", "--topology", "2mixed", "--tokens", "100k", "--policy", "keeper", *rollout

    (live,), (simulated,) = results(*choices, command=replay).values(), results(*choices).values()

    assert live["blocks"] == simulated["blocks"]
    for run in ("withoutHandOver", "withHandOver"):
        for figure in ("hitRate", "handedOver"):  # `hitsLost` is the small difference of two such hit rates
            assert live["rollout"][run][figure] == pytest.approx(simulated["rollout"][run][figure], rel=0.03)
    assert live["rollout"]["withHandOver"]["hitsLost"] < live["rollout"]["withoutHandOver"]["hitsLost"] / 4


def test_one_wrong_bit_or_a_dead_sidecar_ends_the_replay(fleet):
    nodes = LiveNodes(fleet, [Role.MIXED], size=size_for(2, BLOCK_BYTES))
    nodes.metaserver.start()
    fleet.wait_ready()
    (sidecar,), blocks = nodes.sidecars, np.array([0, 1])
    with closing(LiveCluster(workload_of([0, 1]), nodes, policy="two-class")) as cluster:
        cluster.attach()
        cluster.save(0, blocks)
        cluster.load(0, blocks)
        np.memmap(max(sidecar.pool_dir.iterdir(), key=os.path.getsize))[-1] ^= 1

        with pytest.raises(ReplayFailed, match="served 1 wrong bytes"):
            cluster.load(0, blocks)

        sidecar.kill()
        with pytest.raises(ReplayFailed, match="stopped answering"):
            cluster.settle()


def test_a_terminated_replay_leaves_no_daemon_and_no_file():
    command = [sys.executable, "-m", "kvpool_cli", "replay", "multi-turn", "--topology", "1mixed"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: len(process.children(recursive=True)) >= 4, 120)  # down to the NIXL agent
            family = process.children(recursive=True)
            pool = next(Path(m.path) for each in family for m in each.memory_maps() if m.path.startswith("/dev/shm/kv"))
        finally:
            process.terminate()

        assert "Traceback" not in process.communicate()[1]
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    assert not pool.parent.exists()
