"""The sizing curve of live daemons, from the Python client's calls."""

import random
from contextlib import ExitStack

import numpy as np
import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of, metric
from kvpool.protocol.layout import PAGE_BYTES, size_for
from kvpool_cli.replay.cases import Bound, Study, simulate_cases
from kvpool_cli.replay.topology import Routing, Topology
from kvpool_cli.replay.workload import chats
from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_sidecar.disk.format import disk_size_for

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


def test_with_disks_the_curve_has_the_real_hit_rate_and_names_the_write_rate_only_once_that_costs_hits(fleet, tmp_path):
    def serve(prompts):
        """A prompt always goes to the same pod, so that no fetch can be late on a busy machine."""
        for prompt in prompts:
            pod, chain = pods[prompt % 2], hashes_of(prompt, 20)
            pod.load(chain, np.empty(len(chain) * BLOCK, np.uint8))
            assert pod.save(chain, bytes_of(chain, BLOCK)) == len(chain)
            eventually(pod._session.sync_directory)  # which waits for the disk
            asked.append(len(chain))

    def sizing():
        return eventually(lambda: (found := metaserver.get("/v1/sizing"))["blocks"] == sum(asked) and found)

    size, write_rate = disk_size_for(400, BLOCK), 1400 * PAGE_BYTES // DAY_SECONDS  # 1,400 blocks a day
    disk = "--disk-dir", str(tmp_path), "--disk-size", str(size), "--disk-write-rate", str(write_rate)
    metaserver = fleet.metaserver("--policy", "keeper")
    sidecars = [fleet.sidecar(*disk, size=size_for(160, BLOCK)) for _ in range(2)]
    fleet.wait_ready()
    asked = []
    with ExitStack() as stack:
        pods = [stack.enter_context(kvpool.connect(s.socket, fingerprint="f", block_bytes=BLOCK)) for s in sidecars]

        serve(random.Random(0).choices(range(80), k=200))
        found = sizing()
        by_disk = {point["diskFactor"]: point["hitRate"] for point in found["diskPoints"]}
        assert found["points"][1]["hitRate"] == by_disk[1] == pytest.approx(found["measuredHitRate"], abs=0.03)
        assert by_disk[0] + 0.2 < by_disk[1] < by_disk[2] - 0.1
        assert found["summary"].startswith("Twice the disk would raise the hit rate")

        serve(range(100, 200))
        eventually(lambda: all(member["disk"]["heldBack"] for member in metaserver.get("/v1/members")))
        serve([200])  # so that the answer is from after that
        found = sizing()
        assert (found["writeRateCostsHits"], "writeRate" in found["summary"]) == (False, False)
        assert found["driveWritesPerDay"] == pytest.approx(found["diskWriteRate"] * DAY_SECONDS / (2 * size)) != 0

        serve(range(160, 180))
        found = sizing()
        assert (found["writeRateCostsHits"], "raise spec.disk.writeRate" in found["summary"]) == (True, True)
        assert metric(metaserver, "kvpool_write_rate_costs_hits") == 1
