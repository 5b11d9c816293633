"""A hybrid model resumes from a disk, which takes all of its attention blocks and a state of each of three groups."""

import shutil
import uuid

import pytest

from harness.engine.disk_pods import start_pods
from harness.engine.nursery import BLOCK, prompt
from harness.engine.volume import blocks_on
from harness.support import eventually
from tests.engine.hybrid.test_models import NEXT_MESSAGE, ROUNDING

pytestmark = pytest.mark.conformance

MODEL, STATE_GROUPS = "mamba2-3to1", 3
SET_UP = {"block_bytes": 32 << 10, "device_blocks": 32, "env": {"KVPOOL_DECODE_CHECKPOINTS": "2"}}
QUESTIONS = [prompt(2 * BLOCK - 8, seed) for seed in range(6)]  # each leaves its prompt's state after one block
each_reader = pytest.mark.parametrize(
    ("reader", "source"), [(0, "localHits"), (1, "peerHits")], ids=["own disk", "a peer's"]
)


@pytest.fixture(scope="module")
def _disk_pods(module_fleet, nursery, tmp_path_factory):
    module_fleet.metaserver()
    here, there = start_pods(module_fleet, nursery, MODEL, [tmp_path_factory.mktemp("volume") for _ in "ab"], **SET_UP)
    with here.engine, there.engine:
        yield here, there


@pytest.fixture
def pods(_disk_pods):
    for pod in _disk_pods:
        pod.begin()
    return _disk_pods


def chats_on_disk(pod):
    """Return each chat's next turn, and the block up to which it can hit.

    Half of them repeat the answer, and so need its checkpoint. The others need the prompt's state.
    """
    chats = [question + pod.engine.generate(question, 12).tokens + NEXT_MESSAGE for question in QUESTIONS[:3]]
    for question in QUESTIONS[3:]:
        pod.engine.generate(question, 1)
        chats.append(question + NEXT_MESSAGE)
    pod.push_out()
    return chats, [2] * 3 + [1] * 3


def check_resumes(pod, chats, ends):
    warm = pod.answer_at_once(chats, 2)

    assert [each.cached for each in warm] == [end * BLOCK for end in ends]
    cold = [pod.engine.generate(chat, 2, salt=uuid.uuid4().hex) for chat in chats]
    assert not any(each.cached for each in cold)
    assert all(each.matches(right, ROUNDING) for each, right in zip(warm, cold, strict=True))


@each_reader
def test_a_crowd_resumes_from_prompt_states_and_checkpoints_that_have_left_memory(pods, reader, source):
    chats, ends = chats_on_disk(pods[0])

    check_resumes(pods[reader], chats, ends)

    assert pods[reader].count("diskHits") == pods[reader].count(source) == sum(ends) + STATE_GROUPS * len(ends)


def test_a_checkpoint_is_withdrawn_from_the_disk_and_the_latest_two_stay(pods):
    pod, question = pods[0], QUESTIONS[0]
    pod.engine.call("set_stepping", False)
    request = pod.engine.submit(question, 2 * BLOCK + 12)  # which crosses the ends of blocks 2, 3 and 4
    while not pod.count("checkpointsAdmitted"):
        pod.engine.call("step")
    oldest = pod.engine.call("harness.engine.tweaks:state_keys", 2)

    def oldest_on_disk():
        return len(oldest.intersection(key for key, _ in blocks_on(pod.volume)))

    pod.push_out()  # which takes the request on by less than two blocks
    eventually(lambda: oldest_on_disk() == STATE_GROUPS)
    text = question + pod.engine.collect(request).tokens

    eventually(lambda: not oldest_on_disk())
    pod.push_out()
    check_resumes(pod, [text[: end * BLOCK] + NEXT_MESSAGE for end in (3, 4)], [3, 4])
    assert pod.count("diskHits") == 4 + 2 * STATE_GROUPS
    check_resumes(pod, [text[: 2 * BLOCK] + NEXT_MESSAGE], [1])


def test_with_no_metaserver_a_new_pod_resumes_from_the_volume_of_one_that_was_killed(pods, fleet, engines, tmp_path):
    chats, ends = chats_on_disk(pods[0])
    eventually(lambda: len(blocks_on(pods[0].volume)) == pods[0].sidecar.get("/v1/classes")["disk"]["blocks"])
    shutil.copytree(pods[0].volume, tmp_path / "volume")  # as a kill would leave it

    (pod,) = start_pods(fleet, engines, MODEL, [tmp_path / "volume"], **SET_UP)

    eventually(lambda: pod.sidecar.get("/v1/classes")["disk"]["blocks"] == len(blocks_on(pod.volume)))
    check_resumes(pod, chats, ends)
    assert pod.count("diskHits") == sum(ends) + STATE_GROUPS * len(ends)
