"""The entry point by which an engine joins the pool with no flag: `KVPOOL_SOCKET` is enough.

An engine that starts without kvpool must start with it. vLLM does not catch what a plugin raises, and images pin old
releases, so this module and what it imports at load use the standard library alone, in syntax that any Python of theirs
can read.
"""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from kvpool.engine.stand_down import stand_down
from kvpool.protocol import notices
from kvpool.vllm.releases import adapter_for

if TYPE_CHECKING:
    from collections.abc import Callable


def register() -> None:
    """vLLM calls this once in each of its processes."""
    socket_path = os.environ.get("KVPOOL_SOCKET")
    if not socket_path:
        return
    try:
        import vllm

        adapter_for(vllm.__version__)
        from vllm.engine.arg_utils import EngineArgs

        EngineArgs.create_engine_config = _with_pool(EngineArgs.create_engine_config, socket_path)
    except Exception as error:
        stand_down(socket_path, error)


def _with_pool(create: Callable[..., Any], socket_path: str) -> Callable[..., Any]:
    """Every way to start vLLM goes through `create`. Editing its result instead would skip vLLM's own checks."""

    @functools.wraps(create)
    def create_engine_config(args: Any, *more: Any, **named: Any) -> Any:
        given = dict(vars(args))
        try:
            from kvpool.vllm.connector import KVPoolConnector

            config = KVPoolConnector.build_config(args, lambda: create(args, *more, **named))
        except Exception as error:
            vars(args).update(given)  # vLLM writes there what it resolves, which may differ without a connector
            config = create(args, *more, **named)  # if this raises too, the fault is not kvpool's
            stand_down(socket_path, error, _ranks_started_by(config.parallel_config))
        else:
            args.kv_transfer_config = given["kv_transfer_config"]
            notices.clear_notice(socket_path, notices.STOOD_DOWN)
        return config

    return create_engine_config


def _ranks_started_by(parallel: Any) -> range:
    if parallel.data_parallel_size == 1:
        return notices.NO_RANKS
    return range(parallel.data_parallel_rank, parallel.data_parallel_rank + parallel.data_parallel_size_local)
