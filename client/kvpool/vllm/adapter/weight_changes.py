"""Notice that a running engine's weights change. vLLM tells no connector, and does not even require a cache reset.

Every route to a rank ends in one of two dispatchers, one for each executor. A call there counts as a change unless
`known.calls` lists it as harmless, so any function that a caller sends does. A caller in the rank's own process can
also take the model itself: its `load_weights` is watched, and a write to its tensors cannot be.

While a sleep has the weights in doubt, loading them is no change yet: `rank_sleep` compares them afterwards.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvpool.engine.weights.state import WeightState
from kvpool.vllm.adapter.known import HARMLESS, Table
from kvpool.vllm.adapter.lora_ranks import TAKE_REPORTS
from kvpool.vllm.adapter.rank_sleep import RankSleep

_watched: "weakref.WeakKeyDictionary[WeightState, RankSleep]" = weakref.WeakKeyDictionary()
_watched_models: "weakref.WeakSet[Any]" = weakref.WeakSet()
_calls: Table = {}  # of the release that this process runs


def watch(weights: WeightState, calls: Table, sleep: RankSleep) -> None:
    """Tell `weights` before this rank's weights change."""
    _calls.update(calls)
    _wrap_dispatchers()
    _watched[weights] = sleep


def _retire() -> None:
    for weights in _watched:
        weights.note_change()


def _before_loading() -> None:
    for weights in _watched:
        if not weights.in_doubt:
            weights.note_change()


@functools.cache
def _wrap_dispatchers() -> None:
    from vllm.v1.executor import multiproc_executor, uniproc_executor

    run_method, execute = uniproc_executor.run_method, multiproc_executor.WorkerProc._execute_worker_rpc

    def run_in_process(rank: Any, method: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        _before_call(rank, method, args, named)
        return run_method(rank, method, args, named)

    def execute_in_child(process: Any, request: tuple[Any, ...]) -> Any:
        *_, method, args, named, _replying_rank = request
        _before_call(process.worker, method, args, named)
        return execute(process, request)

    uniproc_executor.run_method = run_in_process
    multiproc_executor.WorkerProc._execute_worker_rpc = execute_in_child


def _before_call(rank: Any, method: object, args: Sequence[Any], named: Mapping[str, Any]) -> None:
    if method == TAKE_REPORTS:  # kvpool's own
        return
    entry = _calls.get(method) if isinstance(method, str) else None
    if method == "reload_weights":
        _before_loading()
    elif entry is None or entry.classification is not HARMLESS:
        _retire()
    elif method == "get_kv_connector_handshake_metadata":  # it comes in every release, and leads to the model
        model = rank.get_model()
        if hasattr(model, "load_weights") and model not in _watched_models:  # it comes again after each sleep
            _watched_models.add(model)
            model.load_weights = _retiring(model.load_weights)
    for weights, sleep in _watched.items():
        sleep.before_call(weights, rank, method, args, named)


def _retiring(change: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(change)
    def change_weights(*args: Any, **named: Any) -> Any:
        _before_loading()
        return change(*args, **named)

    return change_weights
