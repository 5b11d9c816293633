"""Runs in an engine's process: makes things happen at an exact stage of a request."""

import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import huggingface_hub.constants
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.lora.request import LoRARequest
from vllm.v1.engine.input_processor import InputProcessor

from harness.engine import inside
from kvpool.engine.copies.device import HostCopier
from kvpool.session.session import Session
from kvpool.vllm.adapter import connector

STAGES = {
    "lookup": (Session, "lookup"),
    "locate": (Session, "locate"),
    "fetch": (Session, "fetch"),
    "pin": (Session, "lease_for_read"),
    "load": (HostCopier, "load"),
    "reserve": (Session, "reserve"),
    "save": (HostCopier, "save"),
    "commit": (Session, "start_commit"),
}
_reached, _go_on = threading.Event(), threading.Event()


def signal_at(stage, pid, number):
    _once_before(stage, lambda: os.kill(pid, number))


def hold_at(stage):
    """For the copies only, which have threads of their own."""
    _go_on.clear()
    _once_before(stage, _go_on.wait)


def delay(stage, seconds):
    _once_before(stage, lambda: time.sleep(seconds))


def go_on():
    _go_on.set()


def reached():
    return _reached.is_set()


def note(stage):
    _once_before(stage, lambda: None)


def step_until_reached():
    inside.step_until(reached)


def step(count):
    for _ in range(count):
        inside.step()


def step_for(seconds):
    end = time.monotonic() + seconds
    inside.step_until(lambda: time.monotonic() > end)


def copies_ended_by_unregistering():
    """Do what a GPU's worker does before it gives the cache's memory away. A CPU's worker does not sleep."""
    rank = get_kv_transfer_group()
    rank.unregister_kv_caches()
    return len(rank.connector_worker.worker.jobs._finished)


def rests_in(steps):
    """Step, and return how often the connector rested."""
    with mock.patch.object(connector, "time") as clock:
        for _ in range(steps):
            inside.step()
    return clock.sleep.call_count


def awaits_pull():
    return bool(inside.connector()._manager._awaiting_pull)


def abort(name):
    inside.llm.llm_engine.abort_request([name])


def preempt_all(*, reset_pool):
    return inside.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=reset_pool)


def count_preemptions():
    scheduler, counted = inside.core().scheduler, []
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *args, **named: (counted.append(1), preempt(*args, **named))[1]
    scheduler.preemptions = counted


def preemptions():
    return len(inside.core().scheduler.preemptions)


def leftovers():
    """Step until the engine is idle, and return what it still holds."""
    scheduler, manager = inside.core().scheduler, inside.connector()._manager
    inside.step_until(lambda: not scheduler.has_requests())
    blocks = scheduler.kv_cache_manager.block_pool
    held = {
        "device blocks": blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks(),
        "requests": len(manager.requests),
        "writes": len(manager.saves._waiting)
        + len(manager.saves._being_copied)
        + len(manager.pool.session._open_writes),
    }
    return {name: count for name, count in held.items() if count}


def _once_before(stage, action):
    owner, name = STAGES[stage]
    original = getattr(owner, name)

    def once(*args, **named):
        setattr(owner, name, original)
        _reached.set()
        action()
        return original(*args, **named)

    _reached.clear()
    setattr(owner, name, once)


def forget_lora_numbers():
    """Newer releases refuse a number that this front end has seen with another path. A second front end would not."""
    vars(inside.llm.llm_engine).get("_lora_adapters", {}).clear()


def use_hub_cache(folder):
    huggingface_hub.constants.HF_HUB_CACHE = folder


def name_of_image(lora):
    """Return the key in vLLM's encoder cache of one image under this adapter."""
    processor = SimpleNamespace(lora_config=SimpleNamespace(enable_tower_connector_lora=True))
    return InputProcessor._get_mm_identifier(processor, "image", LoRARequest(**lora))
