"""A prompt that one engine computed is a hit on another, with another sidecar."""

import pytest

from harness.engine.nursery import BLOCK, Answer, prompt
from harness.engine.pods import two_pods
from harness.support import eventually

pytestmark = pytest.mark.conformance

TEXT = prompt(200, seed=1)
MLA_BLOCK = 16
MLA_PAGE_BYTES = MLA_BLOCK * (512 + 64) * 2  # the latent vector and its positional part, in bfloat16


@pytest.mark.parametrize(("model", "ranks"), [("dense", 1), ("dense", 2), ("window", 1)])
@pytest.mark.smoke
def test_a_second_engine_loads_the_first_ones_prompt(fleet, engines, model, ranks):
    (here, there), (first, second) = two_pods(fleet, engines, model, tensor_parallel_size=ranks)

    cold, from_peer, from_own_pool = first.generate(TEXT), second.generate(TEXT), second.generate(TEXT)

    assert (cold.cached, from_peer.cached, from_own_pool.cached) == (0, 192, 192)
    assert from_peer.matches(cold)
    assert from_own_pool.matches(cold)
    assert not first.generate([7, *TEXT[1:]]).matches(cold), "the output must depend on the loaded blocks"

    stats, classes = there.get("/v1/stats"), there.get("/v1/classes")
    loaded = {"dense": 6, "window": 6 + 2}[model]  # of a window of 64 tokens, only its last two blocks
    assert (stats["peerHits"], stats["localHits"], stats["misses"]) == (loaded, loaded, 0)
    assert stats["fetchedBytes"] == loaded * classes["blockBytes"]
    assert classes["classes"]["reclaimable"]["blocks"] == loaded
    assert here.get("/v1/classes")["classes"]["reclaimable"]["blocks"] == 0

    assert stats["loadedTokens"] == 2 * 192
    assert [sum(stats[times]["counts"].values()) for times in ("loadTimes", "fetchTimes")] == [2, 1]
    sizing = eventually(lambda: (found := fleet._metaserver.get("/v1/sizing"))["blocks"] == 4 * 6 and found)
    assert (sizing["measuredHitRate"], sizing["ceiling"]) == (0.5, 0.5)


def test_pipeline_stages_share_one_slot(fleet, engines):
    (here, _), (first, second) = two_pods(fleet, engines, "dense", pipeline_parallel_size=2)

    cold, from_peer = first.generate(TEXT), second.generate(TEXT)

    assert from_peer.cached == 192
    assert from_peer.matches(cold)
    assert here.get("/v1/status")["fingerprintParts"]["shards"] == "tensor 1, pipeline 2"


def test_only_what_the_engines_own_cache_lacks_is_fetched_and_only_once(fleet, engines):
    (_, there), (first, second) = two_pods(fleet, engines, "dense", enable_prefix_caching=True)
    cold = first.generate(TEXT)
    second.generate(TEXT[:70], 1, transfer={"max_load_tokens": 0, "max_offload_tokens": 0})
    second.call("set_stepping", False)

    answers = [second.collect(request) for request in [second.submit(TEXT) for _ in range(3)]]

    assert all(answer.cached == 192 and answer.matches(cold) for answer in answers)
    assert there.get("/v1/stats")["fetchedBytes"] == 4 * there.get("/v1/classes")["blockBytes"]


def test_a_hit_may_end_inside_a_block(fleet, engines):
    _, (first, second) = two_pods(fleet, engines, "mamba2", enable_prefix_caching=True, prefix_match_unit=8)

    cold, from_peer = first.generate(TEXT[:180]), second.generate(TEXT[:180])
    limited = first.generate(prompt(180, seed=2), transfer={"max_offload_tokens": 64})

    assert limited.reason == "length"
    assert from_peer.cached == 176
    assert from_peer.matches(cold)


def test_mla_is_stored_once_for_all_ranks(fleet, engines):
    (here, _), (first, second) = two_pods(fleet, engines, "mla", tensor_parallel_size=2, block_size=MLA_BLOCK)
    whole = first.generate(TEXT[:80], 17)

    # One token is left to compute: the CPU's prefill and decode kernels disagree, with or without a load.
    resumed = second.generate(TEXT[:80] + whole.tokens[:1], 16)

    assert resumed.cached == 80
    assert resumed.matches(Answer(whole.tokens[1:], whole.logprobs[1:], 0, whole.reason), tolerance=0)
    assert here.get("/v1/classes")["blockBytes"] == 4 * MLA_PAGE_BYTES


def test_a_full_pool_gives_up_the_tail_of_a_chat_before_its_head(fleet, engines):
    sidecar = fleet.sidecar(size=(10 * 128 + 16) << 10)
    engine = engines.engine("dense", sidecar, enable_prefix_caching=False, max_num_batched_tokens=64)
    engine.wait_attached()
    assert sidecar.get("/v1/classes")["capacityBlocks"] == 10
    chat = TEXT + engine.generate(TEXT, 57).tokens  # 8 blocks, saved in several steps

    engine.generate(prompt(5 * BLOCK, seed=2), 1)

    assert engine.generate(chat, 1).cached == 5 * BLOCK
