"""Runs in an engine's process."""

import threading

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.request import Request

from harness.engine import inside
from kvpool.engine.scheduler.view import block_key
from kvpool.protocol.keys import leading
from kvpool.vllm.adapter import connector


def cost():
    """Return what the connector has for router events, and how many threads run for them."""
    events = inside.connector()._events
    return events and type(events).__name__, [thread.name for thread in threading.enumerate()].count("kvpool-events")


def announce_nothing():
    """Call this before the engine starts."""
    connector.announced_group = lambda config, view: None


def hash_one_token_ahead():
    """As with EAGLE drafts, which the rig cannot run. Call this before the engine starts."""
    VllmConfig._resolve_num_hash_lookahead_tokens = lambda config: 1


def held(tokens, salt=None):
    """Return how many leading tokens the pool holds, for a model with one cache group."""
    hasher = inside.core().request_block_hasher
    request = Request("probe", tokens, SamplingParams(), None, cache_salt=salt, block_hasher=hasher)
    session, maker, _ = inside.connector()._manager.pool
    keys = maker.derive_each([block_key(each, 0) for each in request.block_hashes])
    return leading(session.lookup(keys)) * inside.core().scheduler.block_size


def wait_for_disk():
    inside.connector()._manager.pool.session.sync_directory()
