"""Real engines whose peers are behind links on which fetching takes far longer than computing."""

import itertools

import pytest

from harness.engine.nursery import BLOCK, nixl, prompt
from harness.network import Network
from harness.support import eventually, metric
from tests.engine.conftest import engines, nursery  # noqa: F401 (fixtures)
from tests.engine.test_prefill_decode import FOR_DECODE
from tests.storm.plan import TOLERANCE

SLOW, FAST = "40mbit", "10gbit"
TOKENS = 30 * BLOCK + 5  # 4 MB of the dense model, so most of a second
WHOLE = 30 * BLOCK

_seeds = itertools.count(1)


@pytest.fixture(scope="session", autouse=True)
def network():
    return Network()


@pytest.fixture
def start(fleet, network, engines):  # noqa: F811
    def start(model, *options, policy="two-class", size="256Mi"):
        """Start a pod on a slow link for each engine's options. Each has computed a prompt, and so knows its speed."""
        network.start(fleet.metaserver("--policy", policy, start=False), FAST)
        pods = []
        for each in options:
            sidecar = fleet.sidecar(size=size, start=False)
            link = network.start(sidecar, SLOW)
            pods.append(engines.engine(model, sidecar, wait=False, **each))
            pods[-1].sidecar, pods[-1].link = sidecar, link
        fleet.wait_ready()
        for pod in pods:
            pod.end()
            pod.wait_attached(sharing=True)
            pod.generate(new_text(), 1), pod.generate(new_text(), 1)
        return pods

    return start


def new_text(tokens=TOKENS):
    return prompt(tokens, seed=next(_seeds))


def cached_of(owner, engine):
    """Return how much of a prompt that only `owner` has is a hit on `engine`."""
    text = new_text()
    cold, answer = owner.generate(text, 4), engine.generate(text, 4)
    assert answer.matches(cold)
    return answer.cached


def skipped(pod):
    return metric(pod.sidecar, "kvpool_skipped_fetches_total")


def learn(owner, engine):
    eventually(lambda: cached_of(owner, engine) == 0 and engine.call("peers_are_slow"), 60)


def test_an_engine_tries_a_peer_then_computes_and_fetches_again_once_the_link_is_faster(start):
    owner, engine = start("dense", {}, {})

    assert cached_of(owner, engine) > 0
    learn(owner, engine)
    before = skipped(engine)
    assert [cached_of(owner, engine) for _ in range(3)] == [0] * 3
    assert skipped(engine) == before + 3 * (WHOLE // BLOCK)

    owner.link.limit(FAST)

    eventually(lambda: cached_of(owner, engine) == WHOLE, 30)
    assert metric(engine.sidecar, "kvpool_failed_fetches_total") == 0


def test_a_request_that_must_queue_anyway_is_fetched_meanwhile(start):
    owner, engine = start("dense", {}, {"max_num_seqs": 1})
    learn(owner, engine)
    text = new_text()
    cold, before = owner.generate(text, 4), engine.sidecar.get("/v1/stats")["fetchedBytes"]
    size = engine.sidecar.get("/v1/classes")["blockBytes"] * WHOLE // BLOCK

    ahead = engine.submit(new_text(4), 1000)
    queued = engine.submit(text, 4)
    answer = engine.collect(queued)

    assert len(engine.collect(ahead).tokens) == 1000
    assert (answer.cached, answer.matches(cold)) == (WHOLE, True)
    assert engine.sidecar.get("/v1/stats")["fetchedBytes"] - before >= size


@pytest.mark.parametrize("model", ["dense", "window", "mamba2"])
def test_a_crowded_engine_gives_cold_answers_whatever_part_of_its_fetches_has_arrived(start, model):
    owner, engine = start(model, {}, {"max_num_seqs": 3, "max_num_batched_tokens": 256})
    heads = [new_text(10 * BLOCK) for _ in range(4)]
    texts = [heads[number % 4] + new_text(number * 25 + 1) for number in range(24)]
    cold = [owner.generate(text, 24) for text in texts]

    names = [engine.submit(text, 24) for text in texts]
    answers = [engine.collect(name) for name in names[:12]]
    owner.link.limit("2mbit")  # on `SLOW`, the hybrid's fetches often keep up with its queue
    answers += [engine.collect(name) for name in names[12:]]
    owner.link.limit(SLOW)

    assert all(answer.matches(each, TOLERANCE) for answer, each in zip(answers, cold, strict=True))
    assert skipped(engine) > 0
    assert engine.sidecar.get("/v1/stats")["peerHits"] > 0
    eventually(lambda: not engine.sidecar.get("/v1/stats")["leased"])


def test_with_prefill_and_decode_apart_keeper_recomputes_no_more_than_lru(fleet, start, network):
    roles = ({"kv_transfer_config": nixl(role)} for role in ("kv_producer", "kv_consumer"))
    prefill, decode = start("dense", *roles, policy="lru", size="16Mi")  # 127 blocks, and five chats reach 120
    metaserver, recomputed = fleet._metaserver, {}
    for policy in ("lru", "keeper"):
        metaserver.stop()
        metaserver.flags[1] = policy
        with metaserver.host.entered():
            metaserver.start()
        eventually(lambda: all(pod.sidecar.get("/v1/classes")["policy"] == policy for pod in (prefill, decode)))  # noqa: B023
        prefill.wait_attached(sharing=True)
        learn(decode, prefill)
        chats, recomputed[policy] = [[] for _ in range(5)], 0
        for _, chat in itertools.product(range(4), chats):
            chat += new_text(6 * BLOCK - 4)
            assert prefill.call("reset_prefix_cache")
            first = prefill.generate(chat, 1, transfer=FOR_DECODE)
            recomputed[policy] += len(chat) - first.cached
            chat += decode.generate(chat, 4, transfer=first.transfer).tokens
            eventually(lambda: prefill.call("step") or prefill.call("reset_prefix_cache"))  # once decode has pulled

    print("Tokens recomputed:", recomputed)
    assert recomputed["keeper"] <= recomputed["lru"]
