"""A prompt that has left memory is a hit from a disk, with the answer that it had when it was computed."""

import os
import signal

import pytest

from harness.engine.deployment import DENSE_BLOCK_BYTES
from harness.engine.disk_pods import crowded, sidecar_with_disk, start_pods, wait_for_disk
from harness.engine.hybrid_pods import held
from harness.engine.nursery import BLOCK, complete, post_route, prompt
from harness.engine.volume import blocks_on
from harness.support import eventually

pytestmark = pytest.mark.conformance

BLOCKS = 6  # that are full, of each text
TEXTS = [prompt(BLOCKS * BLOCK + 8, seed) for seed in range(8)]
DEVICE_BLOCKS = 16  # for two of them


@pytest.fixture(scope="class")
def pods(module_fleet, nursery, tmp_path_factory):
    module_fleet.metaserver()
    volumes = [tmp_path_factory.mktemp("volume") for _ in range(2)]
    here, there = start_pods(
        module_fleet, nursery, "dense", volumes, block_bytes=DENSE_BLOCK_BYTES, device_blocks=DEVICE_BLOCKS
    )
    with here.engine, there.engine:
        yield here, there


class TestTwoPods:
    @pytest.mark.parametrize(("reader", "source"), [(0, "localHits"), (1, "peerHits")], ids=["own disk", "a peer's"])
    def test_a_crowd_of_prompts_that_have_left_memory_hits_in_full(self, pods, reader, source):
        for pod in pods:
            pod.begin()
        cold = [pods[0].engine.generate(text) for text in TEXTS]
        pods[0].push_out()

        warm = pods[reader].answer_at_once(TEXTS)

        assert [(each.cached, again.cached) for each, again in zip(cold, warm, strict=True)] == [(0, 192)] * len(TEXTS)
        assert all(again.matches(each) for each, again in zip(cold, warm, strict=True))
        assert pods[reader].count("diskHits") == pods[reader].count(source) == BLOCKS * len(TEXTS)
        assert not pods[0].engine.generate([7, *TEXTS[0][1:]]).matches(cold[0]), "the output must depend on the blocks"


def test_with_no_metaserver_a_new_pod_adopts_the_volume_and_vllms_reset_empties_it(fleet, engines, tmp_path):
    def start_pod():
        sidecar = sidecar_with_disk(fleet, tmp_path, DENSE_BLOCK_BYTES)
        server = engines.server("dense", sidecar, env={"VLLM_SERVER_DEV_MODE": "1"}, **crowded(DEVICE_BLOCKS))
        server.wait_ready()
        wait_for_disk(sidecar)
        return sidecar, server

    sidecar, server = start_pod()
    cold = [complete(server.port, text) for text in TEXTS]
    eventually(lambda: held(sidecar) == BLOCKS * len(TEXTS))
    os.kill(server.pid, signal.SIGTERM)  # in a pod's order. A reset at an engine's end or start would void the volume.
    eventually(lambda: not sidecar.get("/v1/status")["engines"], seconds=60)
    assert sidecar.stop(40) == 0

    sidecar, server = start_pod()
    eventually(lambda: sidecar.get("/v1/classes")["disk"]["blocks"] == BLOCKS * len(TEXTS))
    for text, first in zip(TEXTS[1:], cold[1:], strict=True):
        again = complete(server.port, text)
        assert (again.cached, again.matches(first)) == (192, True)
    assert sidecar.get("/v1/stats")["diskHits"] == BLOCKS * len(TEXTS[1:])

    post_route(server.port, "/reset_prefix_cache?reset_external=true")

    assert complete(server.port, TEXTS[0]).cached == 0  # which was on the disk alone
    assert sidecar.get("/v1/classes")["disk"]["blocks"] == 0
    eventually(lambda: not blocks_on(tmp_path))
