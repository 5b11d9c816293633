"""Announce the pool's blocks through the publisher of an engine that has `--kv-events-config`.

A connector's own way, `take_events`, is called only in a step, so an idle engine would report no eviction. This module
takes the scheduler's publisher instead, and describes blocks as vLLM does in its own events.

Only one full-attention group is announced. Routers index no other kind, and a hash that two groups stored would be
gone for them after its first removal.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, cast

from vllm.config import VllmConfig
from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from kvpool.engine.events.blocks import Adapter, Event, Medium, Removed, Run, Stored
from kvpool.engine.events.stream import Stream
from kvpool.engine.events.thread import EventThread
from kvpool.engine.scheduler.manager import PoolManager
from kvpool.engine.scheduler.view import CacheGroup, CacheView
from kvpool.vllm.adapter.wrapping import Wrapper

_MEDIA = {Medium.MEMORY: MEDIUM_CPU, Medium.DISK: MEDIUM_STORAGE}

# A block's extra keys, and the tokens after it that its hash covers.
_Extra = tuple[tuple[Any, ...] | None, tuple[int, ...]]


def announced_group(config: VllmConfig, view: CacheView) -> CacheGroup | None:
    """Return None if there is nothing to announce, or nobody to tell."""
    events = config.kv_events_config
    if events is None or not events.enable_kv_cache_events or events.publisher == "null":
        return None
    groups = [group for group in view.groups if group.is_full_attention]
    return max(groups, key=lambda group: group.block_tokens, default=None)


class KVEvents:
    def __init__(self, cache: KVCacheManager, manager: PoolManager, view: CacheView, group: CacheGroup) -> None:
        self._cache, self._manager, self._view, self._group = cache, manager, view, group
        self._described: dict[str, int] = {}  # blocks, by request
        self._scheduler: Scheduler | None = None
        self._thread: EventThread | None = None
        _wrapper.route(["get_kv_connector"], cache, self)

    def get_kv_connector(self, scheduler: Scheduler, get: Callable[[], Any]) -> Any:
        """The engine core calls this as it starts, which is the first sight of the scheduler."""
        if self._scheduler is None:
            self._scheduler = scheduler
            self._join(scheduler.kv_event_publisher)
        return get()

    def note_step(self, step: SchedulerOutput) -> None:
        if self._scheduler is None:  # it is not of vLLM's class, so the engine is retired
            return
        for name, tokens in step.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            self._describe(request, request.num_computed_tokens + tokens)

    def note_finished(self, request: Request) -> None:
        """One that never ran may yet have had its blocks fetched."""
        self._describe(request, request.num_tokens)
        self._described.pop(request.request_id, None)

    def flush(self) -> None:
        """vLLM would hold back the event of a reset until its next step."""
        if self._scheduler and (events := self._cache.take_events()):
            self._scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), events))

    def _join(self, publisher: Any) -> None:
        publish, shut_down = publisher.publish, publisher.shutdown
        kind, _ = self._cache.kv_cache_event_metadata[self._group.number]
        stream = Stream(Translator(publish, self._group, kind))
        thread = self._thread = EventThread(self._manager, self._group, stream)

        def publish_in_stream(batch: KVEventBatch) -> None:
            clears = any(isinstance(event, AllBlocksCleared) for event in batch.events)
            stream.send_engines(functools.partial(publish, batch), clears=clears)

        def stop_and_shut_down() -> None:
            thread.stop()
            shut_down()

        publisher.publish, publisher.shutdown = publish_in_stream, stop_and_shut_down
        thread.start()

    def _describe(self, request: Request, tokens: int) -> None:
        size, first = self._group.block_tokens, self._described.get(request.request_id, 0)
        stride = size // self._view.hash_tokens
        end = min(tokens // size, len(request.block_hashes) // stride)
        if end <= first or self._thread is None or not (tracked := self._manager.requests.get(request.request_id)):
            return
        self._described[request.request_id] = end
        try:
            extras = self._extras(request, range(first * size, end * size, size))
        except Exception:  # vLLM's helpers know more kinds of input than have been tested
            self._thread.give_up()
            return
        run = Run(
            request.block_hashes[first * stride - 1] if first else None,
            request.block_hashes[(first + 1) * stride - 1 : end * stride : stride],
            request.all_token_ids[first * size : end * size],
            extras,
            Adapter(tracked.lora.lora, tracked.lora.blocks) if tracked.lora else None,
        )
        self._thread.describe(run)

    def _extras(self, request: Request, starts: range) -> list[object]:
        lookahead = self._view.hash_lookahead_tokens
        keys_of = self._cache.block_pool.generate_event_extra_keys if lookahead else generate_block_hash_extra_keys
        # With text alone, only the first block differs from the rest, by the salt.
        vary = lookahead or request.mm_features or request.prompt_embeds is not None
        extras: list[object] = []
        image = 0
        for start in starts if vary else starts[:2]:
            end = start + starts.step
            keys, image = keys_of(request, start, end, image)
            (untagged,) = to_event_extra_keys([keys])
            extras.append(_shared(untagged, tuple(request.all_token_ids[end : end + lookahead])))
        return extras + extras[-1:] * (len(starts) - len(extras))


class Translator:
    """A `Publisher` of vLLM's events. Dynamo drops those that name an owner, or a remote locality."""

    def __init__(self, publish: Callable[[KVEventBatch], None], group: CacheGroup, kind: str) -> None:
        self._publish, self._group, self._kind = publish, group, kind

    def publish_clear(self) -> None:
        self._publish(KVEventBatch(time.time(), [AllBlocksCleared()]))

    def prepare(self, events: list[Event]) -> Callable[[], None]:
        translated = [self._removed(each) if isinstance(each, Removed) else self._stored(each) for each in events]
        return functools.partial(self._publish, KVEventBatch(time.time(), translated))

    def _removed(self, event: Removed) -> BlockRemoved:
        hashes = list(map(maybe_convert_block_hash, event.hashes))
        return BlockRemoved(block_hashes=hashes, medium=_MEDIA[event.medium], group_idx=self._group.number)

    def _stored(self, event: Stored) -> BlockStored:
        run = event.run
        extra_keys, lookahead = zip(*cast("list[_Extra]", run.extras), strict=True)
        stored = BlockStored(
            block_hashes=list(map(maybe_convert_block_hash, run.hashes)),
            parent_block_hash=maybe_convert_block_hash(run.parent) if run.parent else None,
            token_ids=run.tokens,
            block_size=self._group.block_tokens,
            lora_id=run.adapter.lora.number if run.adapter else None,
            medium=_MEDIA[event.medium],
            lora_name=run.adapter.lora.name if run.adapter else None,
            extra_keys=list(extra_keys),
            group_idx=self._group.number,
            kv_cache_spec_kind=self._kind,
        )
        if lookahead[0]:  # older releases have no such field
            stored.lookahead_token_ids = list(map(list, lookahead))
        return stored


@functools.lru_cache(maxsize=1024)
def _shared(keys: tuple[Any, ...] | None, lookahead: tuple[int, ...]) -> _Extra:
    """Most blocks have the same, and the catalog keeps each block's."""
    return keys, lookahead


_wrapper: Wrapper[KVEvents] = Wrapper(Scheduler, lambda scheduler: scheduler)
