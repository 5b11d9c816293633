"""The rules of decode checkpoints, on vLLM's real scheduler and real sidecars. Blocks have 4 tokens.

The engines check the bytes of every block that they store or load, so each test also shows that those are right.
"""

import random

import grpc
import numpy as np
import pytest

from harness.engine.hybrid_pods import held
from harness.support import metric
from kvpool_common.api.proto.peer_pb2 import LeaseRequest, ReleaseRequest
from kvpool_common.api.proto.peer_pb2_grpc import PeerStub

pytestmark = pytest.mark.conformance

TEXT = list(range(100, 600))
SLOT_BYTES = 64
MODES = {
    "plain": {},
    "async": {"overlap": True},
    "drafts": {"drafts": 3},
    "async-drafts": {"overlap": True, "drafts": 3},
}
PERIODIC_STATES = pytest.mark.vllm("<0.36")  # later releases refuse a positive interval for Mamba
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def leaving_at(tokens):
    return [*TEXT[:tokens], 7, 7]


BRANCH, REPLAY = leaving_at(17), leaving_at(21)


def answer(engine, *, computed, prompt=6, **options):
    """The last token of an answer is never computed."""
    engine.submit(TEXT, prompt, computed + 1 - prompt, **options)
    engine.run()


def probe(engine, text):
    """Return the hit on a pod that holds nothing."""
    engine.hold_only(text, [])
    engine.forget_device_cache()
    return engine.hit(text)


@each_mode
@pytest.mark.parametrize(("keep", "stored", "hits"), [(0, [4], (4, 4)), (2, [4, 8, 12, 16, 20], (16, 20))])
@pytest.mark.smoke
def test_a_branch_and_a_replay_resume_on_another_pod(pods, modelless, mode, keep, stored, hits):
    first, second = modelless(pods.here, keep, **mode), modelless(pods.there, keep, **mode)

    answer(first, computed=22)

    assert (probe(second, BRANCH), probe(second, REPLAY)) == hits
    assert first.ever_stored() == stored
    assert (first.leaked(), second.leaked()) == (0, 0)


@pytest.mark.parametrize(
    "replay",
    [
        pytest.param(20, marks=pytest.mark.vllm(">=0.35")),
        pytest.param(4, marks=pytest.mark.vllm("<0.35")),  # these releases keep no state of an answer
    ],
)
def test_without_checkpoints_the_same_engine_resumes_at_most_a_full_replay_from_its_own_cache(pods, modelless, replay):
    engine = modelless(pods.here, 0)

    answer(engine, computed=22)

    assert (engine.hit(REPLAY), engine.hit(BRANCH)) == (replay, 4)
    assert pods.count(pods.here, "localHits") == 0


def test_a_model_with_no_attention_resumes_from_its_state_alone(pods, modelless):
    first, second = (modelless(sidecar, groups={"state": 4}) for sidecar in (pods.here, pods.there))

    answer(first, computed=22)

    assert (probe(second, BRANCH), probe(second, REPLAY)) == (16, 20)


@each_mode
def test_wherever_an_answer_ends_its_last_two_committed_states_are_kept(pods, modelless, mode):
    engine = modelless(pods.here, **mode)
    for prompt in (5, 6, 7):  # so that drafts straddle the boundaries in each way
        for computed in range(16, 21):
            for ending in ({"computed": computed}, {"computed": 99, "stop": TEXT[computed]}):
                engine.hold_only(TEXT, [])
                engine.forget_device_cache()
                earlier = len(engine.ever_stored())

                answer(engine, prompt=prompt, **ending)

                last = computed // 4 * 4
                assert engine.states(TEXT) == [4, last - 4, last], (prompt, ending)
                assert max(engine.ever_stored()[earlier:]) == last
                assert not engine.leaked()


@each_mode
def test_requests_that_are_preempted_or_aborted_store_only_right_states_and_leak_nothing(pods, modelless, mode):
    engine = modelless(pods.here, device_blocks=36, **mode)
    texts = [[number, *TEXT] for number in range(10, 15)]
    names = [engine.submit(text, 4 + number, 61 - number) for number, text in enumerate(texts)]

    engine.run(names[0], until_tokens=21)
    engine.abort(names[0])
    engine.run()

    assert engine.preemptions()
    for text in texts[1:]:  # a preemption just after a boundary loses that one state, so the other may be older
        _, last = (end for end in engine.states(text) if end > 8)
        assert last == 64
    assert not engine.leaked()
    assert pods.here.get("/v1/stats")["leased"] == 0


@each_mode
def test_an_answers_last_state_is_saved_although_the_next_prompts_want_every_free_block(pods, modelless, mode):
    engine = modelless(pods.here, device_blocks=21, **mode)
    engine.run(engine.submit(TEXT, 6, 15), until_tokens=21)

    for number in range(10):
        engine.submit([number, *TEXT], 3)
    engine.run()

    assert engine.states(TEXT) == [4, 16, 20]
    assert not engine.leaked()


def test_checkpoints_lie_where_a_block_of_every_group_ends(pods, modelless):
    groups = {"attention": 12, "state": 4, "second state": 4}
    first, second = modelless(pods.here, groups=groups), modelless(pods.there, groups=groups)

    answer(first, prompt=14, computed=58)

    assert first.states(TEXT) == first.states(TEXT, group="second state") == [12, 36, 48]
    assert probe(second, leaving_at(59)) == 48


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        (0, [4, 32, 36]),
        pytest.param(4, list(range(4, 37, 4)), marks=PERIODIC_STATES),
        pytest.param(12, [4, 12, 24, 28, 32, 36], marks=PERIODIC_STATES),
    ],
)
@each_mode
def test_prompt_states_and_periodic_ones_are_kept_beside_the_checkpoints(pods, modelless, mode, retention, kept):
    engine = modelless(pods.here, retention=retention, **mode)

    answer(engine, computed=36)

    assert engine.states(TEXT) == kept


@pytest.mark.parametrize("sharer", ["in step", "later"])
def test_a_state_that_another_request_claims_survives(pods, modelless, sharer):
    engine = modelless(pods.here)
    long = engine.submit(TEXT, 2, 39)
    if sharer == "later":
        engine.run(long, until_tokens=5)

    answer(engine, prompt=2, computed=14)

    assert engine.states(TEXT) == [8, 12, 36, 40]


def test_a_checkpoint_that_becomes_another_requests_prompt_state_survives(pods, modelless):
    first, second = modelless(pods.here), modelless(pods.here)
    first.run(first.submit(TEXT, 6, 35), until_tokens=20)

    assert second.hit(BRANCH) == 16
    first.run()

    assert first.states(TEXT) == [4, 16, 36, 40]


def test_a_load_ends_with_the_right_bytes_after_its_state_was_withdrawn(pods, modelless):
    first, second, peer = modelless(pods.here), modelless(pods.here), modelless(pods.there)
    first.run(first.submit(TEXT, 6, 100), until_tokens=20)
    loading = second.submit(BRANCH, len(BRANCH))
    second.hold_next_load()

    first.run()
    assert slots_without_a_key(pods.here) == 1
    assert peer.states(TEXT, anywhere=True) == first.states(TEXT) == [4, 100, 104]
    second.release_loads()
    second.run()

    assert (second.hit_of(loading), second.loads_failed()) == (16, 0)
    assert slots_without_a_key(pods.here) == 0


def test_a_peers_lease_holds_with_the_right_bytes_after_its_state_was_withdrawn(pods, modelless):
    """The test takes the fetching sidecar's part, so that it can stop between the lease and the read."""
    engine = modelless(pods.here)
    name = engine.submit(TEXT, 6, 30)
    engine.run(name, until_tokens=20)
    with grpc.insecure_channel(pods.here.listen) as channel:
        source, key = PeerStub(channel), engine.keys(TEXT, [("state", 16)]).tobytes()
        lease = source.Lease(LeaseRequest(keys=key, block_bytes=SLOT_BYTES))
        (slot,) = np.frombuffer(lease.slots, np.intp)

        engine.run()

        assert not source.Lease(LeaseRequest(keys=key, block_bytes=SLOT_BYTES)).slots
        assert slots_without_a_key(pods.here) == 1
        assert engine.slot_holds(slot, "state", TEXT[:16])
        assert source.Release(ReleaseRequest(lease=lease.lease)).held
    assert slots_without_a_key(pods.here) == 0


def slots_without_a_key(sidecar):
    pool = sidecar.get("/v1/classes")
    return pool["capacityBlocks"] - pool["freeBlocks"] - held(sidecar)


def test_a_fetched_copy_outlives_the_checkpoint_and_only_the_used_state_is_moved(pods, modelless):
    first, second = modelless(pods.here), modelless(pods.there)
    first.run(first.submit(TEXT, 6, 35), until_tokens=20)
    assert first.states(TEXT) == [4, 12, 16]

    assert second.hit(BRANCH) == 16
    first.run()

    assert pods.count(pods.there, "fetchedBytes") == (4 + 1) * SLOT_BYTES
    assert (first.states(TEXT), second.states(TEXT)) == ([4, 36, 40], [16])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "groups",
    [{"attention": 4, "state": 4}, {"state": 4, "second state": 4, "window": 4, "attention": 4}],
    ids=["two groups", "four groups"],
)
def test_a_hit_ends_at_the_last_boundary_that_every_group_can_supply(pods, modelless, groups, seed):
    far, near = modelless(pods.there, 0, groups=groups), modelless(pods.here, 0, groups=groups)
    draw, ends, hits = random.Random(seed), range(4, 33, 4), set()
    for case in range(20):
        text = [1000 + case, *TEXT[: draw.randrange(27, 35)]]
        blocks = [(group, end) for group in groups for end in ends if end <= len(text)]
        survivors = [block for block in blocks if draw.random() < (0.95 if block[0] == "attention" else 0.7)]
        places = {block: draw.choice(["far", "near", "far and near"]) for block in survivors}
        far.hold_only(text, [block for block in survivors if "far" in places[block]])
        near.hold_only(text, [block for block in survivors if "near" in places[block]])
        fetched = pods.count(pods.here, "fetchedBytes")

        hits.add(hit := near.hit(text))

        usable = [end for end in ends if end < len(text) and needed_for(end, groups) <= set(survivors)]
        assert hit == max(usable, default=0), places
        moved = sum(places[block] == "far" for block in needed_for(hit, groups))
        assert pods.count(pods.here, "fetchedBytes") - fetched == moved * SLOT_BYTES, places
    assert len(hits) > 4


def needed_for(hit, groups):
    reach = {"attention": hit, "window": 8}
    return {(group, end) for group in groups for end in range(hit, max(0, hit - reach.get(group, 4)), -4)}


@pytest.mark.parametrize("policy", ["lru", "keeper", "two-class"])
def test_an_answer_of_100_blocks_leaves_two_decode_states_in_the_pool_and_the_directory(pods, modelless, policy):
    pods.begin(policy)
    first, second = modelless(pods.here), modelless(pods.there)
    counted = checkpoint_metrics(pods.here)

    answer(first, computed=406)

    assert second.states(TEXT, anywhere=True) == first.states(TEXT) == [4, 400, 404]
    assert held(pods.here) == pods.listed() == 101 + 3
    assert [probe(second, leaving_at(tokens)) for tokens in (407, 402, 399)] == [404, 400, 4]
    assert list(checkpoint_metrics(pods.here) - counted) == [100, 98, 2]


def checkpoint_metrics(sidecar):
    events = ("admitted", "withdrawn", "hit")
    return np.array([metric(sidecar, f'kvpool_checkpoints_total{{event="{event}"}}') for event in events])
