"""Tiny hybrids on real vLLM: turn 2, on another pod, resumes from the state that turn 1 decoded.

Chats are replayed as token ids, since a random model's text does not tokenize back to what it generated.
"""

from dataclasses import dataclass

import pytest
from packaging.specifiers import SpecifierSet

from harness.engine.nursery import Engine, nixl, prompt
from harness.engine.releases import RELEASE
from harness.support import eventually

pytestmark = pytest.mark.conformance

KEEPS_AN_ANSWERS_STATE = RELEASE in SpecifierSet(">=0.35")  # in vLLM's own cache
END_OF_CALL = 5
FOR_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
NEXT_MESSAGE = prompt(5, seed=9)
ROUNDING = 1e-3  # of log-probabilities in float32: decoding updates a state token by token, and prefill by chunks


@dataclass
class Pair:
    model: str
    first: Engine
    second: Engine
    block: int

    def question(self, seed):
        return prompt(self.block * 3 // 2, seed)

    def until(self, computed):
        """Return the length of an answer after which that many tokens are computed. Its last token never is."""
        return computed + 1 - self.block * 3 // 2


@pytest.fixture(scope="class", params=["mamba2", "gdn"])
def pair(request, nursery, pods):
    first, second = pods.start_engines(nursery, request.param)
    with first, second:
        yield Pair(request.param, first, second, first.call("harness.engine.tweaks:block_size"))


class TestTurnTwoOnAnotherPod:
    @pytest.fixture(autouse=True)
    def empty_pools(self, pods):
        pods.begin()

    def check_resumes(self, pods, pair, chat, *, at, is_checkpoint):
        resumed = pair.second.generate(chat, 8)
        assert resumed.cached == at
        assert pods.count(pods.there, "peerHits") == at // pair.block + 1
        assert pods.count(pods.here, "checkpointHits") == is_checkpoint

        is_on_device = KEEPS_AN_ANSWERS_STATE or not is_checkpoint
        if is_on_device:
            pods.begin()
        own_hit = pair.first.generate(chat, 8)
        assert (own_hit.cached, pods.count(pods.here, "localHits") == 0) == (at, is_on_device)
        assert resumed.matches(own_hit, tolerance=0)
        if pair.model == "mamba2":  # in bfloat16, merely chunking a prompt otherwise changes the output
            cold = pair.second.generate(chat, 8, salt="cold")
            assert cold.cached == 0
            assert resumed.matches(cold, ROUNDING)

    def test_a_normal_turn(self, pods, pair):
        question = pair.question(seed=1)
        answer = pair.first.generate(question, pair.until(4 * pair.block + 3))

        assert pods.count(pods.here, "checkpointsWithdrawn") == 1
        self.check_resumes(pods, pair, question + answer.tokens + NEXT_MESSAGE, at=4 * pair.block, is_checkpoint=True)

    def test_a_tool_call_whose_last_step_completes_a_block(self, pods, pair):
        question, length = pair.question(seed=2), pair.until(2 * pair.block)
        ending = {"stop_token_ids": [END_OF_CALL], "logit_bias": {END_OF_CALL: 100}, "min_tokens": length - 1}
        call = pair.first.generate(question, 2 * length, **ending)

        assert (call.reason, len(call.tokens)) == ("stop", length)
        self.check_resumes(pods, pair, question + call.tokens + NEXT_MESSAGE, at=2 * pair.block, is_checkpoint=True)

    def test_a_turn_whose_reasoning_was_dropped_falls_back_to_the_prompts_state(self, pods, pair):
        question = pair.question(seed=3)
        answer = pair.first.generate(question, pair.until(2 * pair.block + 3))
        chat = question + answer.tokens[8:] + prompt(20, seed=4)

        assert pods.count(pods.here, "checkpointsAdmitted") == 1
        self.check_resumes(pods, pair, chat, at=pair.block, is_checkpoint=False)

    def test_the_wrong_state_gives_another_output(self, pair):
        engine, question = pair.first, pair.question(seed=5)
        chat = question + engine.generate(question, pair.until(2 * pair.block + 3)).tokens + NEXT_MESSAGE
        own_hit = engine.generate(chat, 8)

        assert engine.call("reset_prefix_cache")
        right = engine.generate(chat, 8)
        assert engine.call("reset_prefix_cache")
        engine.call("harness.engine.tweaks:load_the_previous_state_once")
        wrong = engine.generate(chat, 8)

        assert wrong.cached == right.cached == 2 * pair.block
        assert right.matches(own_hit, tolerance=0)
        assert not wrong.matches(own_hit, 10 * ROUNDING)


def test_checkpoints_work_beside_hits_that_end_inside_a_block(pods, engines):
    first, second = pods.start_engines(engines, "mamba2", options=[{"prefix_match_unit": 8}] * 2)
    pods.begin()
    question = prompt(50, seed=1)
    replay = question + first.generate(question, 20).tokens + NEXT_MESSAGE

    for chat, hit in ((question + NEXT_MESSAGE, 48), (replay, 64)):
        resumed = second.generate(chat, 8)
        assert resumed.cached == hit
        assert resumed.matches(second.generate(chat, 8, salt=f"cold {hit}"), ROUNDING)


@pytest.fixture(scope="class")
def split(nursery, pods):
    options = [{"kv_transfer_config": nixl(role)} for role in ("kv_producer", "kv_consumer")]
    prefill, decode = pods.start_engines(nursery, "mamba2", options=options)
    with prefill, decode:
        yield prefill, decode


class TestPrefillAndDecode:
    @pytest.mark.parametrize(("seed", "policy"), list(enumerate(["two-class", "lru", "keeper"])))
    def test_a_state_saved_on_decode_is_a_hit_on_prefill(self, pods, split, seed, policy):
        prefill, decode = split
        pods.begin(policy)
        for engine in split:
            eventually(lambda: engine.call("harness.engine.tweaks:policy") == policy)  # noqa: B023

        def turn(chat, count):
            handed_over = prefill.generate(chat, 1, transfer=FOR_DECODE)
            return decode.generate(chat, count, transfer=handed_over.transfer), handed_over.cached

        question = prompt(60, seed)
        chat = question + turn(question, 72)[0].tokens + NEXT_MESSAGE
        answer, hit = turn(chat, 8)

        assert hit == 128
        counters = ("checkpointsAdmitted", "checkpointsWithdrawn", "checkpointHits")
        assert [pods.count(pods.there, counter) for counter in counters] == [3, 1, 1]
        assert answer.matches(prefill.generate(chat, 8, salt="cold"), ROUNDING)
