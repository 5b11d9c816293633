"""The sizing curve of live daemons, from the Python client's calls."""

from contextlib import ExitStack

import numpy as np
import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of, metric
from kvpool.protocol.layout import size_for
from kvpool_cli.replay.cases import Bound, Study, simulate_cases
from kvpool_cli.replay.topology import Routing, Topology
from kvpool_cli.replay.workload import chats

BLOCK = 64
SLOTS = 1000  # of each sidecar


def test_the_curve_is_that_of_the_simulators_global_lru_and_says_that_keeper_would_gain(fleet):
    workload = chats("chats", conversations=16, clients=8, sizes=())
    metaserver, sidecars = fleet.metaserver(), [fleet.sidecar(size=size_for(SLOTS, BLOCK)) for _ in range(2)]
    fleet.wait_ready()
    assert metaserver.get("/v1/sizing")["ceiling"] is None
    hashes = hashes_of("block", workload.block_count)
    steps = [(request.lookup_ms, False, request.prompt) for request in workload.requests]
    steps += [(request.save_ms, True, [*request.prompt, *request.answer]) for request in workload.requests]

    with ExitStack() as stack:
        pods = [stack.enter_context(kvpool.connect(s.socket, fingerprint="f", block_bytes=BLOCK)) for s in sidecars]
        for _, is_save, blocks in sorted(steps, key=lambda step: step[0]):
            chain = [hashes[block] for block in blocks]
            if is_save:  # on prefill and on decode
                assert [pod.save(chain, bytes_of(chain, BLOCK)) for pod in pods] == [len(chain)] * 2
            else:
                pods[0].load(chain, np.empty(len(chain) * BLOCK, np.uint8))
        eventually(lambda: metaserver.get("/v1/sizing")["blocks"] == workload.prompt_blocks)
        sizing = eventually(lambda: (found := metaserver.get("/v1/sizing"))["keeperHitRate"] and found)

    sizes = [int(point["memoryFactor"] * 2 * SLOTS * workload.block_tokens) for point in sizing["points"]]
    study = Study(workload, Topology.parse("1mixed"), Routing.ROUND_ROBIN, sizes, [Bound.GLOBAL_LRU])
    expected = [case.outcome.hit_rate for case in simulate_cases(study, lambda: None)]
    assert [point["memoryFactor"] for point in sizing["points"]] == [0.5, 1, 2, 4, 8]
    assert [point["hitRate"] for point in sizing["points"]] == pytest.approx(expected, abs=0.02)
    assert sizing["ceiling"] == pytest.approx(workload.best_hit_rate, abs=0.001)
    stats = sidecars[0].get("/v1/stats")
    hit_rate = (stats["localHits"] + stats["peerHits"]) / workload.prompt_blocks
    assert sizing["measuredHitRate"] == pytest.approx(hit_rate, abs=0.001)
    assert sizing["summary"].startswith("The policy keeper would raise the hit rate from ")
    assert metric(metaserver, 'kvpool_sizing_hit_rate{memory_factor="8"}') == pytest.approx(expected[-1], abs=0.02)
