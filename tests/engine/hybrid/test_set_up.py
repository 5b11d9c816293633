"""A set-up that cannot work is told so: by an error if it was made by hand, and by a notice if a KVPool asked."""

import re

import pytest

from harness.engine.nursery import EngineError, prompt
from harness.support import eventually
from tests.engine.hybrid.modelless_proxy import HYBRID, by_hand

pytestmark = pytest.mark.conformance

TEXT = list(range(100, 140))
OBSTACLES = {
    "dense": ({"groups": {"attention": 4}}, "no Mamba layers.*decodeCheckpoints"),
    "only windows": ({"groups": {"window": 4}}, "no Mamba layers.*decodeCheckpoints"),
    "windows too": ({"groups": HYBRID | {"window": 4}}, "sliding windows.*decodeCheckpoints"),
    "no interval": ({"retention": None}, "--prefix-cache-retention-interval to 0."),
    "long drafts": ({"drafts": 4}, "num_speculative_tokens in --speculative-config below 4"),
}
each_obstacle = pytest.mark.parametrize(("options", "reason"), OBSTACLES.values(), ids=OBSTACLES)


def notices(sidecar):
    return sidecar.get("/v1/status")["notices"]


@each_obstacle
def test_checkpoints_asked_for_by_hand_are_refused(pods, modelless, options, reason):
    with pytest.raises(EngineError, match=f"Unsupported: .*{reason}"):
        modelless(pods.here, 2, **options)


@each_obstacle
def test_checkpoints_asked_for_by_the_pool_go_off_with_a_notice(pods, modelless, options, reason):
    engine = modelless(pods.here, None, **options)

    engine.submit(TEXT, 6, 9)
    engine.run()

    assert re.search(reason, eventually(lambda: notices(pods.here).get("checkpointsOff")))
    assert pods.count(pods.here, "saved") > 0
    assert pods.count(pods.here, "checkpointsAdmitted") == 0

    modelless(pods.here, None)
    eventually(lambda: "checkpointsOff" not in notices(pods.here))


def test_with_no_retention_interval_the_pool_keeps_every_state(pods, modelless):
    engine = modelless(pods.here, 0, retention=None)

    engine.submit(TEXT, 6, 17)
    engine.run()

    assert engine.states(TEXT) == [4, 8, 12, 16, 20]


def test_an_interval_that_is_not_whole_blocks_is_refused_by_vllm_itself(pods, modelless):
    with pytest.raises(EngineError, match=r"prefix_cache_retention_interval \(6\) must be"):
        modelless(pods.here, retention=6)


def test_a_sliding_window_model_in_a_pool_with_checkpoints_starts_and_shares(pods, engines):
    pods.begin()
    engine = engines.engine("window", pods.here, env={"KVPOOL_DECODE_CHECKPOINTS": "2"})
    engine.wait_attached()

    engine.generate(prompt(70, seed=1), 1)

    assert "no Mamba layers" in eventually(lambda: notices(pods.here).get("checkpointsOff"))
    assert "decode checkpoints are off. The model has no Mamba layers" in engine.log()
    assert pods.count(pods.here, "saved") > 0


def test_a_hybrid_with_prefix_caching_off_starts_without_the_pool(pods, engines):
    engine = engines.engine("mamba2", pods.there, env={"KVPOOL_DECODE_CHECKPOINTS": "2"}, enable_prefix_caching=False)

    assert len(engine.generate(prompt(10, seed=1), 2).tokens) == 2
    assert "--enable-prefix-caching" in eventually(lambda: notices(pods.there).get("stoodDown"))
    assert "kvpool is off. A model with recurrent state needs the prefix cache." in engine.log()


def test_a_hybrid_with_prefix_caching_off_and_the_connector_set_by_hand_is_an_error(pods, engines):
    connector = by_hand(socket=pods.there.socket, decode_checkpoints=2)

    with pytest.raises(EngineError, match=r"Unsupported: .*Set --enable-prefix-caching"):
        engines.engine("mamba2", kv_transfer_config=connector, enable_prefix_caching=False)
