"""Prefill and decode on separate engines, joined by NIXL. Chats are replayed as token ids."""

import itertools
import shutil

import numpy as np
import pytest

from harness.engine.deployment import Deployment
from harness.engine.nursery import BLOCK, MODELS, complete, nixl, prompt
from harness.support import eventually, metric

FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture(scope="module")
def plain(nursery):
    with nursery.engine("dense", enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture(scope="class")
def pods(nursery):
    with Deployment() as deployment:
        yield deployment.start(nursery, blocks_per_pod=32)


class TestTwoPrefillAndTwoDecodeServers:
    def test_a_chat_hits_what_decode_saved_and_prefills_copies_become_spares(self, pods, plain):
        pods.begin("two-class")
        chat, cached = prompt(200, seed=1), []
        for turn in range(3):
            answer = complete(pods.port, chat, 57)
            assert answer.matches(plain.generate(chat, 57))
            cached.append(answer.cached)
            chat += answer.tokens
            eventually(lambda: pods.listed() == (len(chat) - 1) // BLOCK)  # noqa: B023
            if turn == 0:
                eventually(lambda: pods.resident(pods.prefill) == (0, 6))
                assert pods.resident(pods.decode) == (8, 0)
                assert sum(metric(p, 'kvpool_demotions_total{cause="finished_sending"}') for p in pods.prefill) == 6
            chat += prompt(40, seed=turn)

        assert cached == [0, 256, 352]  # past the prompts' 192 and 288 tokens, which is all that prefill saved
        assert pods.total("lookups", pods.decode) == 0
        assert [status["role"] for status in pods.statuses()] == ["prefill", "prefill", "decode", "decode"]

    def test_keeper_recomputes_less_than_two_class_in_a_pool_that_is_too_small(self, pods):
        recomputed, outputs = {}, {}
        for policy in ("two-class", "keeper"):
            pods.begin(policy)
            if policy == "keeper":
                prompt_that_decode_keeps(pods)  # the engines have then heard of the policy
            chats, recomputed[policy], outputs[policy] = [[] for _ in range(7)], 0, []
            for turn, (number, chat) in itertools.product(range(4), enumerate(chats)):
                chat += prompt(4 * BLOCK - 4, seed=100 * number + turn)
                outputs[policy].append(answer := complete(pods.port, chat, 4))
                recomputed[policy] += len(chat) - answer.cached
                chat += answer.tokens

        print("tokens recomputed:", recomputed)
        assert recomputed["keeper"] < recomputed["two-class"]
        assert all(ours.matches(theirs) for ours, theirs in zip(*outputs.values(), strict=True))

    def test_with_the_metaserver_down_prefill_saves_its_own_prompts(self, pods):
        pods.begin("keeper")
        text = prompt_that_decode_keeps(pods)

        pods.metaserver.kill()

        eventually(lambda: saved_by_each_side(pods, text) == (3, 3), seconds=60)


def saved_by_each_side(pods, text):
    pods.empty()
    complete(pods.port, text, 4)
    eventually(lambda: sum(pods.resident()) and not pods.total("leased"))
    return sum(pods.resident(pods.prefill)), sum(pods.resident(pods.decode))


def prompt_that_decode_keeps(pods):
    """Twice in a row, so that it holds on both prefill engines."""
    texts = (prompt(100, seed) for seed in range(1000, 1040))
    text = next(text for text in texts if all(saved_by_each_side(pods, text) == (0, 3) for _ in range(2)))
    pods.empty()
    return text


class Pair:
    """One prefill and one decode engine. The test takes the proxy's part."""

    def __init__(self, fleet, engines, model, ranks, roles=("kv_producer", "kv_consumer"), **options):
        self.metaserver = fleet.metaserver()
        self.sidecars = fleet.sidecar(), fleet.sidecar()
        self.prefill, self.decode = (
            engines.engine(model, sidecar, wait=False, kv_transfer_config=nixl(role), tensor_parallel_size=n, **options)
            for sidecar, role, n in zip(self.sidecars, roles, ranks, strict=True)
        )
        fleet.wait_ready()
        for engine in (self.prefill, self.decode):
            engine.end()
            engine.wait_attached(sharing=True)

    def turn(self, tokens, count):
        """Return the answer, and how many tokens were a hit on prefill."""
        first = self.prefill.generate(tokens, 1, transfer=FOR_DECODE)
        return self.decode.generate(tokens, count, transfer=first.transfer), first.cached

    def fingerprints(self):
        members = eventually(lambda: (m := self.metaserver.get("/v1/members")) and all(e["engines"] for e in m) and m)
        return {member["fingerprint"]: member["fingerprintParts"]["shards"] for member in members}


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("ranks", "roles"), [((2, 2), ("kv_both", "kv_both")), ((1, 2), ("kv_producer", "kv_consumer"))]
)
def test_prefill_hits_what_decode_saved_under_any_tensor_parallel_sizes(fleet, engines, plain, ranks, roles):
    pair, chat = Pair(fleet, engines, "dense", ranks, roles, enable_prefix_caching=False), prompt(200, seed=1)

    first, _ = pair.turn(chat, 57)
    eventually(lambda: pair.sidecars[0].get("/v1/classes")["classes"]["reclaimable"]["blocks"] == 6)
    longer = chat + first.tokens + prompt(9, seed=2)
    second, hit = pair.turn(longer, 16)

    assert hit == 256
    assert first.matches(plain.generate(chat, 57))
    assert second.matches(plain.generate(longer, 16))
    assert list(pair.fingerprints().values()) == ["any"]
    assert pair.sidecars[1].get("/v1/stats")["lookups"] == 0


@pytest.mark.conformance
@pytest.mark.smoke
def test_a_save_that_ends_after_the_pull_is_demoted_too_but_not_the_blocks_that_were_there(fleet, engines):
    pair, chat = Pair(fleet, engines, "dense", (1, 1), enable_prefix_caching=False), prompt(200, seed=1)
    pair.prefill.generate(chat[:70], 1)
    pair.prefill.call("tests.engine.mishaps:hold_at", "save")
    first = pair.prefill.call("collect", pair.prefill.submit(chat, 1, transfer=FOR_DECODE), saved=False)
    pair.decode.generate(chat, 1, transfer=first["transfer"])
    eventually(lambda: not pair.prefill.call("tests.engine.mishaps:awaits_pull"))
    assert pair.sidecars[0].get("/v1/stats")["saved"] == 2

    pair.prefill.call("tests.engine.mishaps:go_on")

    eventually(lambda: metric(pair.sidecars[0], 'kvpool_demotions_total{cause="finished_sending"}') == 4)
    classes = pair.sidecars[0].get("/v1/classes")["classes"]
    assert (classes["retained"]["blocks"], classes["reclaimable"]["blocks"]) == (2, 4)


def test_pages_that_are_not_portable_miss_across_tensor_parallel_sizes(fleet, engines):
    pair, chat = Pair(fleet, engines, "mamba2-grouped", (1, 2), enable_prefix_caching=True), prompt(200, seed=1)
    on_decode = pair.decode.generate(chat, 16)

    answer, hit = pair.turn(chat, 16)

    assert hit == 0
    assert answer.matches(on_decode)
    assert pair.sidecars[1].get("/v1/stats")["saved"] > 0
    assert sorted(pair.fingerprints().values()) == ["tensor 1, pipeline 1", "tensor 2, pipeline 1"]


@pytest.mark.conformance
def test_what_vllm_computes_without_a_block_of_its_window_reaches_no_pool(fleet, engines):
    """After a pull of 95 tokens, decode computes the last one again, whose window of 64 starts in the first block."""
    question = prompt(95, seed=1)
    stock = [
        engines.engine("window", wait=False, kv_transfer_config=nixl(role)) for role in ("kv_producer", "kv_consumer")
    ]
    pair = Pair(fleet, engines, "window", (1, 1), prefix_cache_retention_interval=None)
    for engine in stock:
        engine.end()
    pulled = stock[1].generate(question, 4, transfer=stock[0].generate(question, 1, transfer=FOR_DECODE).transfer)
    assert not pulled.matches(stock[0].generate(question, 4, salt="cold"), 1e-3), "vLLM no longer has this fault"

    chat, hits = question + pair.turn(question, 4)[0].tokens, []
    for turn in range(2):
        chat += prompt(9, seed=turn)
        answer, hit = pair.turn(chat, 4)
        assert answer.matches(stock[0].generate(chat, 4, salt=f"cold {turn}"))
        hits.append(hit)

    assert hits == [64, 96]


@pytest.mark.conformance
def test_what_decode_pulls_from_other_weights_reaches_no_pool(fleet, engines, tmp_path):
    """As in a rolling update: the path is the same, so NIXL takes the two for one model."""
    folder, text, sidecars = tmp_path / "model", prompt(200, seed=1), (fleet.sidecar(), fleet.sidecar())
    shutil.copytree(MODELS / "dense", folder)
    fleet.wait_ready()
    old_prefill = engines.engine(folder, sidecars[0], kv_transfer_config=nixl("kv_producer"))
    old_prefill.wait_attached()
    weights = np.fromfile(folder / "model.safetensors", np.uint8)
    weights[len(weights) // 8 * 4] ^= 1
    (folder / "model.safetensors").unlink()  # the running engine may map it
    weights.tofile(folder / "model.safetensors")
    new_decode = engines.engine(folder, sidecars[1], kv_transfer_config=nixl("kv_consumer"))
    new_decode.wait_attached()

    transfer = old_prefill.generate(text, 1, transfer=FOR_DECODE).transfer
    new_decode.generate(text, 40, transfer=transfer)

    assert transfer["remote_block_ids"]
    assert sidecars[1].get("/v1/stats")["saved"] == 0
    assert new_decode.generate(text, 1).cached == 0  # or this request would save them, from vLLM's own cache
    assert sidecars[1].get("/v1/stats")["saved"] == 6


def test_what_decode_pulls_from_an_engine_without_kvpool_reaches_no_pool(fleet, engines):
    """One of 0.1.0 names no origin either, and its pool may have given it poisoned blocks."""
    text, sidecar = prompt(200, seed=1), fleet.sidecar()
    fleet.wait_ready()
    prefill = engines.engine("dense", kv_transfer_config=nixl("kv_producer"))
    decode = engines.engine("dense", sidecar, kv_transfer_config=nixl("kv_consumer"))
    decode.wait_attached()

    decode.generate(text, 40, transfer=prefill.generate(text, 1, transfer=FOR_DECODE).transfer)

    assert sidecar.get("/v1/stats")["saved"] == 0
    decode.generate(text, 1)
    assert sidecar.get("/v1/stats")["saved"] == 6


def test_states_that_nixl_cuts_wrongly_between_ranks_reach_no_pool(fleet, engines):
    pair = Pair(fleet, engines, "mamba2", (1, 2), enable_prefix_caching=True)

    pair.turn(prompt(200, seed=1), 40)

    assert [sidecar.get("/v1/stats")["saved"] > 0 for sidecar in pair.sidecars] == [True, False]
