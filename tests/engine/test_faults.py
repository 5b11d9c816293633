"""Whatever happens to the sidecar or to a request, at whatever stage, no request fails and no output changes.

The model has a sliding window: it has two cache groups, and vLLM does not clear its blocks before using them again.
"""

import itertools
import os
import signal

import pytest

import kvpool
from harness.engine.nursery import prompt
from harness.support import eventually, hashes_of
from kvpool_cli.local.fleet import Fleet

pytestmark = pytest.mark.conformance

SEEDS = itertools.count()
COUNT = 26  # tokens of an answer


class Pod:
    """The engine under test, and a healthy peer that computes each prompt first."""

    def __init__(self, fleet, engine, peer):
        self.fleet, self.sidecar, self.engine, self.peer = fleet, fleet.sidecars[0], engine, peer

    def do(self, function, *args, **named):
        return self.engine.call(f"tests.engine.mishaps:{function}", *args, **named)

    def new_prompt(self, count=COUNT):
        """Return a prompt that only the peer has, and its right answer, which adds a block."""
        text = prompt(200, seed=next(SEEDS))
        right = self.peer.generate(text, count, transfer={"max_offload_tokens": 192})
        return text, right

    def recover(self):
        self.engine.call("set_stepping", True)
        eventually(lambda: self.sidecar.get("/v1/status")["transport"] != "none", seconds=60)
        self.engine.wait_attached(sharing=True)
        assert self.do("leftovers") == {}
        eventually(lambda: self.sidecar.get("/v1/stats")["leased"] == 0, seconds=20)  # sooner than a lease expires


@pytest.fixture(scope="module")
def started(nursery):
    with Fleet() as fleet:
        fleet.metaserver()
        options = {"enable_prefix_caching": False, "max_model_len": 320, "num_gpu_blocks_override": 36, "wait": False}
        engine, peer = (nursery.engine("window", fleet.sidecar(size="16Mi"), **options) for _ in range(2))
        with engine, peer:
            fleet.wait_ready()
            engine.end()
            peer.end()
            peer.wait_attached(sharing=True)
            yield Pod(fleet, engine, peer)


@pytest.fixture
def pod(started):
    started.recover()
    yield started
    started.recover()


@pytest.mark.parametrize(
    "fault", [pytest.param(signal.SIGSTOP, marks=pytest.mark.smoke), signal.SIGKILL], ids=["frozen", "killed"]
)
@pytest.mark.parametrize("stage", ["lookup", "locate", "fetch", "pin", "load", "reserve", "save", "commit"])
def test_a_sidecar_that_fails_changes_no_output(pod, stage, fault):
    (text, right), daemon = pod.new_prompt(), pod.sidecar.daemon_pid()
    pod.do("signal_at", stage, daemon, fault)

    os.kill(pod.sidecar.pid, signal.SIGSTOP)  # or the supervisor would end any wait, by replacing the daemon
    try:
        during = pod.engine.generate(text, COUNT)
    finally:
        os.kill(daemon, signal.SIGCONT)
        os.kill(pod.sidecar.pid, signal.SIGCONT)
    pod.recover()
    afterwards = eventually(lambda: (answer := pod.engine.generate(text, COUNT)).cached == 192 and answer)

    assert pod.do("reached")
    assert during.matches(right)
    assert afterwards.matches(right)


@pytest.mark.smoke
def test_a_load_whose_slots_are_given_away_meanwhile_is_recomputed_and_leaves_no_litter(pod):
    text, right = pod.new_prompt()
    pod.do("hold_at", "load")
    request = pod.engine.submit(text, COUNT)
    eventually(lambda: pod.do("reached"))
    classes = pod.sidecar.get("/v1/classes")
    count, size = classes["capacityBlocks"], classes["blockBytes"]

    os.kill(pod.sidecar.daemon_pid(), signal.SIGKILL)  # which ends the lease
    with kvpool.connect(pod.sidecar.socket, fingerprint="not a number", block_bytes=size) as other:
        eventually(lambda: other.save(hashes_of("litter", count), b"\xff" * (count * size)) == count, seconds=60)
    pod.engine.wait_attached()  # or it has nobody to tell of the misses
    pod.do("go_on")

    assert pod.engine.collect(request).matches(right)
    eventually(lambda: pod.sidecar.get("/v1/stats")["misses"] == 6 + 2)  # the blocks of the failed load
    for text, right in (pod.new_prompt() for _ in range(3)):
        assert pod.engine.generate(text, COUNT, transfer={"max_load_tokens": 0}).matches(right)


@pytest.mark.parametrize("stage", ["lookup", "fetch", "load", "save", "commit"])
@pytest.mark.parametrize("event", ["abort", "preempt", "reset"])
def test_a_request_that_is_interrupted_leaks_nothing_and_changes_no_output(pod, stage, event):
    text, right = pod.new_prompt()
    pod.engine.call("set_stepping", False)
    pod.do("hold_at" if stage in ("load", "save") else "note", stage)
    request = pod.engine.submit(text, COUNT)
    pod.do("step_until_reached")

    if event == "abort":
        pod.do("abort", request)
    else:
        assert pod.do("preempt_all", reset_pool=event == "reset")
    pod.do("go_on")

    if event != "abort":
        assert pod.engine.collect(request).matches(right)
    pod.recover()
    assert pod.engine.generate(text, COUNT).matches(right)


def test_an_engine_in_its_callers_process_rests_only_while_it_can_but_wait(pod):
    text, right = pod.new_prompt()
    pod.engine.call("set_stepping", False)
    pod.do("hold_at", "load")
    request = pod.engine.submit(text, COUNT)
    pod.do("step_until_reached")

    waiting = pod.do("rests_in", 3)
    pod.do("note", "reserve")
    pod.do("go_on")
    pod.do("step_until_reached")
    decoding = pod.do("rests_in", 3)

    assert (waiting, decoding) == (3, 0)
    assert pod.engine.collect(request).matches(right)


def test_requests_that_preempt_each_other_for_device_memory_keep_their_outputs(pod):
    cases = [pod.new_prompt(110) for _ in range(4)]
    pod.do("count_preemptions")
    pod.engine.call("set_stepping", False)

    requests = [pod.engine.submit(text, 110) for text, _ in cases]

    assert all(pod.engine.collect(request).matches(right) for request, (_, right) in zip(requests, cases, strict=True))
    assert pod.do("preemptions") > 0
