"""A full device cache on vLLM's real scheduler, also with the overlapped steps and drafts that the CPU's runner lacks.

The engines check each block that they store, load or start a request from. Blocks have 4 tokens.
"""

import pytest

from harness.support import eventually
from tests.engine.hybrid.modelless_proxy import HYBRID
from tests.engine.hybrid.test_scheduler import MODES, TEXT, each_mode, leaving_at

pytestmark = pytest.mark.conformance

DENSE = {"attention": 4}
KINDS = {
    "dense": {"groups": DENSE, "keep": 0, "device_blocks": 36},
    "window": {"groups": DENSE | {"window": 4}, "keep": 0, "device_blocks": 56},
    "every window": {"groups": DENSE | {"window": 4}, "keep": 0, "device_blocks": 56, "retention": None},
    "hybrid": {"groups": HYBRID, "keep": 2, "device_blocks": 52},
    "every state": {"groups": HYBRID, "keep": 0, "device_blocks": 52, "retention": None},
}


@pytest.mark.parametrize(
    ("mode", "policy"),
    [
        ("plain", "priority"),
        ("async", "fcfs"),
        ("drafts", "fcfs"),
        ("drafts", "priority"),
        ("async-drafts", "priority"),
    ],
)
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_crowd_with_aborts_and_resets_copies_only_right_bytes_and_leaks_nothing(pods, modelless, kind, policy, mode):
    engine = modelless(pods.here, policy=policy, max_num_seqs=6, max_num_batched_tokens=24, **kind | MODES[mode])

    happened = engine.crowd(seed=1, steps=600)

    assert happened["preempted"]
    assert happened["loading"] > 20
    assert not engine.leaked()
    eventually(lambda: not pods.here.get("/v1/stats")["leased"], seconds=20)


@pytest.mark.parametrize("where", ["here", "there"])
def test_an_urgent_request_waits_for_one_hit_and_the_others_keep_their_order(pods, modelless, where):
    texts, saver = [[number, *TEXT[:17]] for number in range(10)], modelless(getattr(pods, where), 0, groups=DENSE)
    for text in texts:
        saver.hit(text)
    engine = modelless(pods.here, 0, groups=DENSE, policy="priority", max_num_seqs=1)
    queued = [engine.submit(text, len(text), 3, priority=5) for text in texts]
    miss = engine.submit([99, 98], 2, priority=5)
    engine.hold_next_load()

    urgent = engine.submit([77, 76], 2, priority=0)
    engine.release_loads()
    engine.run()

    assert engine.start_order() == [queued[0], urgent, *queued[1:], miss]
    assert [engine.hit_of(name) for name in queued] == [16] * 10


@each_mode
@pytest.mark.parametrize("reset_pool", [False, True])
def test_a_reset_preempts_a_request_that_loads_and_one_with_a_step_in_flight(pods, modelless, mode, reset_pool):
    engine = modelless(pods.here, **mode)
    engine.hit(TEXT[:18])
    engine.forget_device_cache()
    running = engine.submit([7, *TEXT], 6, 40)
    engine.run(running, until_tokens=10)
    loading = engine.submit(TEXT, 18)
    engine.hold_next_load()

    assert engine.preempt_all(reset_pool=reset_pool)

    engine.release_loads()
    engine.run()
    assert engine.hit_of(loading) == 0
    assert not engine.leaked()


@pytest.mark.parametrize("stage", ["running", "loading"])
def test_the_id_of_an_aborted_request_can_be_used_again_at_once(pods, modelless, stage):
    engine = modelless(pods.here)
    engine.hit(TEXT[:18])
    engine.forget_device_cache()
    engine.submit(TEXT, 18, 20, name="mine")
    if stage == "loading":
        engine.hold_next_load()
    else:
        engine.run("mine", until_tokens=19)

    engine.abort("mine")
    engine.submit(TEXT, 18, 2, name="mine")
    engine.release_loads()
    engine.run()

    assert engine.hit_of("mine") == 16
    assert not engine.leaked()


def test_a_load_that_is_given_up_ends_before_the_next_step_can_use_its_blocks(pods, modelless):
    engine = modelless(pods.here)
    engine.hit(TEXT[:18])
    engine.forget_device_cache()
    loading = engine.submit(TEXT, 18)
    engine.hold_next_load()

    engine.abort(loading)
    engine.step()

    assert engine.loads_under_way() == 0


def test_blocks_that_a_preemption_by_priority_leaves_uncomputed_are_never_hit(pods, modelless):
    limits = {"policy": "priority", "long_prefill_token_threshold": 12, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    engine = modelless(pods.here, 0, groups=DENSE, device_blocks=14, **limits)
    engine.submit(TEXT, 48, priority=5)
    while not engine.start_order():  # its first chunk has 16 tokens, since it is alone
        engine.step()

    # In its third step this needs a block, just after the long prompt's last chunk has been given the rest.
    engine.submit([7, 8, 9], 3, 4, priority=0)
    engine.run()

    assert engine.preemptions() == 1
    assert not engine.leaked()


def test_the_state_of_a_failed_load_is_not_cached_when_its_request_is_aborted(pods, modelless):
    engine = modelless(pods.here)
    request = engine.submit(TEXT, 6, 40)
    engine.run(request, until_tokens=23)
    engine.preempt_all()
    engine.hold_next_load()  # of its own checkpoint, at 20

    engine.fail_first_load()
    engine.abort(request)
    engine.run()
    engine.hold_only(TEXT, [])
    engine.hit(TEXT[:30])  # brings the attention blocks back

    assert engine.loads_failed() == 1
    assert engine.hit(leaving_at(21)) < 20


def test_a_failed_load_does_not_block_the_loaded_request_whose_blocks_it_needs(pods, modelless):
    engine = modelless(
        pods.here, 0, groups=DENSE | {"window": 4}, device_blocks=42, max_num_seqs=6, max_num_batched_tokens=64
    )
    texts = [[number, *TEXT[:60]] for number in (1, 2)]
    for text in texts:
        engine.hit(text)
    engine.forget_device_cache()
    for text in texts:
        engine.submit(text, len(text), 2)
    engine.hold_next_load(2)

    engine.fail_first_load()  # a recompute takes more of the window's blocks than a load
    engine.release_loads()

    assert engine.unfinished_after(3000) == 0


def test_the_queue_is_not_walked_while_a_load_has_the_last_place(pods, modelless):
    engine = modelless(pods.here, max_num_seqs=1)
    engine.hit(TEXT[:18])
    engine.forget_device_cache()
    engine.submit(TEXT, 18)
    engine.hold_next_load()
    for number in range(20):
        engine.submit([number, *TEXT], 5)

    assert engine.lookups_in_a_step() == 0


def test_the_pool_can_be_reset_twice_between_two_steps_while_a_request_loads(pods, modelless):
    engine = modelless(pods.here)
    engine.hit(TEXT[:18])
    engine.forget_device_cache()
    engine.submit(TEXT, 18)
    engine.hold_next_load()

    assert engine.preempt_all(reset_pool=True)
    assert engine.preempt_all(reset_pool=True)

    engine.step()
    assert engine.loads_under_way() == 0
    engine.run()
    assert not engine.leaked()


def test_a_request_that_fails_in_its_prefill_saves_only_what_it_computed(pods, modelless):
    engine = modelless(pods.here, 0, groups=DENSE)
    request = engine.submit(TEXT, 20)
    engine.start_with(6)

    engine.fail(request)
    engine.run()

    assert engine.states(TEXT, group="attention") == [4]


def test_a_streamed_prompt_is_not_saved_under_the_token_that_its_next_piece_replaced(pods, modelless):
    engine = modelless(pods.here, 0, groups=DENSE)

    engine.stream(TEXT[:13], first_piece=7)
    engine.run()

    assert engine.states(TEXT, group="attention") == [4, 8, 12]


@pytest.mark.vllm("<0.35")
def test_the_blocks_that_a_prefill_runs_past_are_neither_saved_nor_hit(pods, modelless):
    engine = modelless(pods.here, 0, retention=None, drafts=3, kernel_checkpoints=True)
    engine.submit(TEXT, 30)
    engine.start_with(4)  # on 0.31, the blocks for drafts that follow this chunk stay in the table

    engine.run()

    assert engine.states(TEXT) == [4, 28]
    assert engine.hit(leaving_at(21)) == 4
