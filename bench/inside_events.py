"""Runs under the engine rig: the connector's event thread and vLLM's own publisher, with no model."""

import hashlib
import itertools
import random
import time
from typing import Any

import psutil
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, ZmqEventPublisher
from vllm.envs import enable_envs_cache

from kvpool.engine.events.blocks import Run
from kvpool.engine.events.stream import Stream
from kvpool.engine.events.thread import EventThread
from kvpool.engine.scheduler.manager import PoolManager
from kvpool.engine.scheduler.saves import SaveQueue
from kvpool.engine.scheduler.view import CacheGroup, block_key
from kvpool.protocol.messages import Identity
from kvpool.session.session import Session
from kvpool.vllm.adapter.kv_events import Translator

_GROUP = CacheGroup(0, block_tokens=16)
_PROMPT_BLOCKS, _ANSWER_BLOCKS, _PROMPTS_PER_SECOND = 128, 32, 5  # so a busy pod replaces 800 blocks a second
_BLOCKS = _PROMPT_BLOCKS + _ANSWER_BLOCKS
_PATIENCE_SECONDS = 60


class Pod:
    def __init__(self, socket: str, endpoint: str, block_bytes: int) -> None:
        self.stored = self.removed = 0
        self._publisher = ZmqEventPublisher(0, endpoint, buffer_steps=1)  # the buffer is there without kvpool too
        self._translator = Translator(self._publish, _GROUP, "full_attention")
        self._stream, self._numbers = Stream(self._translator), itertools.count()
        self._tokens = random.Random(0).choices(range(100_000), k=_BLOCKS * _GROUP.block_tokens)
        self._manager = PoolManager(SaveQueue(ranks=1, next_job=int, clock=time.monotonic), time.monotonic)
        identity = Identity("bench", block_bytes)
        self._manager.open(Session(socket, engine="bench", identity=identity, deadline=30, on_mapping=None), identity)
        self._thread = EventThread(self._manager, _GROUP, self._stream)
        self._thread.start()

    def serve(self) -> None:
        """Describe a prompt at once and its answer block by block, as an engine does, and save both."""
        number, size = next(self._numbers), _GROUP.block_tokens
        hashes = [hashlib.sha256(b"%d/%d" % (number, at)).digest() for at in range(_BLOCKS)]
        for start, end in itertools.pairwise([0, *range(_PROMPT_BLOCKS, _BLOCKS + 1)]):
            parent, tokens = hashes[start - 1] if start else None, self._tokens[start * size : end * size]
            self._thread.describe(Run(parent, hashes[start:end], tokens, [(None, ())] * (end - start), None))
        assert self._manager.pool is not None
        session, maker, _ = self._manager.pool
        grant = session.reserve(maker.derive_each([block_key(each, 0) for each in hashes]))
        assert grant is not None
        session.commit(grant)

    def serve_and_wait(self, prompts: int) -> None:
        stored = self.stored + prompts * _BLOCKS
        for _ in range(prompts):
            self.serve()
        self.wait_until_stored(stored)

    def wait_until_stored(self, blocks: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.stored < blocks:
            assert time.monotonic() < deadline, "Blocks were not announced."
            time.sleep(0.005)

    def clear(self) -> None:
        self._stream.send_engines(self._translator.publish_clear, clears=True)

    def _publish(self, batch: Any) -> None:
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self.stored = self.removed = 0
            elif isinstance(event, BlockStored):
                self.stored += len(event.block_hashes)
            else:
                self.removed += len(event.block_hashes)
        self._publisher.publish(batch)


def measure(socket: str, endpoint: str, block_bytes: int, blocks: int, rounds: int, seconds: float) -> dict[str, Any]:
    enable_envs_cache()  # as an engine core does
    pod = Pod(socket, endpoint, block_bytes)
    before, prompts = _own_memory(), min(100, blocks // _BLOCKS // 2)
    for _ in range(3 * blocks // 2 // _BLOCKS // prompts + 1):  # so that the spare descriptions are in use too
        pod.serve_and_wait(prompts)
    memory = _own_memory() - before
    cpu = [_busy_share(pod, seconds) for _ in range(rounds)]
    time.sleep(1)
    lag = [_lag(pod, after=turn / rounds) for turn in range(rounds)]
    start = time.perf_counter()
    pod.clear()
    pod.wait_until_stored(blocks)
    again = time.perf_counter() - start
    return {"announced": pod.stored - pod.removed, "cpu": cpu, "lag": lag, "again": again, "memory": memory}


def _busy_share(pod: Pod, seconds: float) -> float:
    """Of all threads but this one, which stands in for the scheduler."""
    start, others = time.perf_counter(), time.process_time() - time.thread_time()
    for _ in range(round(seconds * _PROMPTS_PER_SECOND) or 1):
        pod.serve()
        time.sleep(1 / _PROMPTS_PER_SECOND)
    return (time.process_time() - time.thread_time() - others) / (time.perf_counter() - start) * 100


def _lag(pod: Pod, *, after: float) -> float:
    """The pool is full, so a prompt's batch also has the removals that made room for it."""
    time.sleep(after)
    start = time.perf_counter()
    pod.serve_and_wait(1)
    return (time.perf_counter() - start) * 1e3


def _own_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
