"""Dynamo's indexer, fed by two real engines, knows what each pod's pool holds."""

import operator
import os
import random
import signal
import time
from collections import Counter
from itertools import count, takewhile

import pytest

from harness.engine.nursery import BLOCK, prompt
from harness.routers.real import Indexer, running
from harness.routers.subscriber import Subscriber, events_config
from harness.support import eventually
from kvpool.engine.events.thread import ROUND_SECONDS
from kvpool.protocol.layout import size_for
from kvpool_sidecar.disk.format import disk_size_for

SLOTS, DISK_ROWS, BLOCK_BYTES = 40, 64, 128 << 10
ROUNDS = 3  # of each fault
SALT = "tenant"
FAULTS = ("nothing", "kill_daemon", "restart_engine", "reset_pool", "reset_engine", "reset_both")

_greetings = count(1 << 20)


class Pod:
    """Its engine has no prefix cache of its own, since the indexer counts the GPU's blocks among the host's."""

    def __init__(self, number, fleet, engines, indexer, events, *flags):
        self.number, self.events, self._engines, self._indexer = number, events, engines, indexer
        self.sidecar = fleet.sidecar(*flags, size=size_for(SLOTS, BLOCK_BYTES))
        self._start_engine()

    def ask(self, text, salt):
        self.used.append((text, salt))
        return self.engine.submit(text, 1, salt=_on_the_wire(salt))

    def expected(self, text, salt):
        """What the pool holds of a text, as far as this engine has seen it."""
        seen = [_in_common(text, each) for each, its_salt in self.used if its_salt == salt]
        held = self.engine.call("tests.engine.event_probes:held", text, _on_the_wire(salt))
        return min(held, max(seen, default=0) // BLOCK * BLOCK)

    def told(self, text, salt):
        """What Dynamo says, and what llm-d's rules give."""
        _, dynamo, _ = self._indexer.matched(self.number, text, cache_salt=salt)
        return dynamo, self.events.router.matched(text, BLOCK, salt=_on_the_wire(salt))

    def told_with_disk(self, text):
        """The leading tokens in memory, and in memory or on the disk. Dynamo and llm-d's rules must agree."""
        _, *dynamo = self._indexer.matched(self.number, text)
        llm_d = [self.events.router.matched(text, BLOCK, medium=each) for each in ("CPU", "CPU STORAGE")]
        return tuple(dynamo) if dynamo == llm_d else None

    def nothing(self):
        pass

    def kill_daemon(self):
        dead = self.sidecar.daemon_pid()
        os.kill(dead, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{dead}") and self.sidecar.get("/v1/status")["engines"])
        self.engine.wait_attached(sharing=True)

    def restart_engine(self):
        self.engine.kill()
        self._indexer.unregister(self.number)  # or it would skip batches until their numbers had caught up
        self._start_engine()

    def reset_pool(self):
        self.sidecar.post("/v1/reset")

    def reset_engine(self):
        assert self.engine.call("reset_prefix_cache")

    def reset_both(self):
        assert self.engine.call("reset_prefix_cache", reset_connector=True)

    def _start_engine(self):
        heard, self.used = len(self.events.batches), []
        self._indexer.register(self.number, self.events.endpoint)
        config = events_config(self.events.endpoint.replace("127.0.0.1", "*"))
        self.engine = self._engines.engine("dense", self.sidecar, enable_prefix_caching=False, kv_events_config=config)
        self.engine.wait_attached(sharing=True)
        eventually(lambda: self.events.router and len(self.events.batches) > heard)
        eventually(self._indexer_hears, 60)

    def _indexer_hears(self):
        """It subscribes in its own time, and without replay it never learns what was sent before."""
        text = prompt(BLOCK + 1, seed=next(_greetings))
        self.engine.generate(text, 1)
        time.sleep(2 * ROUND_SECONDS)
        return self._indexer.matched(self.number, text)[1]


def _in_common(first, second):
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def _on_the_wire(salt):
    """Dynamo's workers mark a request's salt in this way, and its indexer knows no other."""
    return salt and f"dynamo-cache-salt:{salt}"


@pytest.fixture
def indexer(fleet):
    with running(port := fleet.free_port(), "dynamo.indexer"):
        yield Indexer(port, BLOCK)


@pytest.fixture
def pods(fleet, engines, indexer):
    fleet.metaserver()
    with (
        Subscriber(fleet.free_port(), connect=True) as first,
        Subscriber(fleet.free_port(), connect=True) as second,
    ):
        yield [Pod(number, fleet, engines, indexer, each) for number, each in enumerate((first, second))]


def test_after_evictions_resets_and_restarts_it_gives_what_each_pool_holds_of_the_blocks_used(pods):
    chance, texts, seen = random.Random(1), [(prompt(70, seed=0), None), (prompt(70, seed=0), SALT)], Counter()
    for fault in chance.sample(FAULTS * ROUNDS, len(FAULTS) * ROUNDS):
        asked = []
        for pod in chance.choices(pods, k=10):
            earlier, salt = chance.choice(texts[-20:] + texts[:2])
            text = earlier[: chance.randint(64, 300)] + prompt(chance.randint(1, 130), seed=len(texts))
            texts.append((text, salt))
            asked.append((pod, pod.ask(text, salt)))
        for pod, name in asked:
            pod.engine.collect(name)
        getattr(chance.choice(pods), fault)()

        for pod in pods:
            for text, salt in texts:
                tokens = pod.expected(text, salt)
                eventually(lambda: pod.told(text, salt) == (tokens, tokens))  # noqa: B023
                seen["none" if not tokens else "all" if tokens > len(text) - BLOCK else "a part"] += 1

    stats = [pod.sidecar.get("/v1/stats") for pod in pods]
    print(f"{seen.total()} answers agreed. Of their prompts, the pools held: {dict(seen)}")
    assert min(seen[each] for each in ("none", "a part", "all")) > 100
    assert sum(each["peerHits"] for each in stats)


def test_it_follows_a_prompt_to_the_disk_behind_a_head_that_stays_in_memory(fleet, engines, indexer, tmp_path):
    fleet.metaserver()
    disk = "--disk-dir", str(tmp_path), "--disk-size", str(disk_size_for(DISK_ROWS, BLOCK_BYTES))
    head, seeds = prompt(2 * BLOCK, seed=1), count(3)
    text = head + prompt(4 * BLOCK + 1, seed=2)
    with Subscriber(fleet.free_port(), connect=True) as events:
        pod = Pod(0, fleet, engines, indexer, events, *disk, "--disk-write-rate", "1Gi")

        def use(blocks):
            for _ in range(blocks // 4):
                pod.engine.generate(head + prompt(4 * BLOCK + 1, next(seeds)), 1)
                pod.engine.call("tests.engine.event_probes:wait_for_disk")

        def expect(*, memory, with_disk):
            eventually(lambda: pod.told_with_disk(text) == (memory * BLOCK, with_disk * BLOCK))

        pod.engine.generate(text, 1)
        expect(memory=6, with_disk=6)
        use(SLOTS)
        expect(memory=2, with_disk=6)
        pod.reset_engine()
        use(4)
        expect(memory=2, with_disk=6)
        use(DISK_ROWS + 8)
        expect(memory=2, with_disk=2)

        pod.engine.generate(text, 1)
        use(SLOTS)
        expect(memory=2, with_disk=6)
        pod.reset_pool()
        expect(memory=0, with_disk=0)
        use(4)
        expect(memory=2, with_disk=2)
