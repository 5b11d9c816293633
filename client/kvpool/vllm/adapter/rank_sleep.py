"""Take a rank through vLLM's sleep, which unmaps the cache and, at level 2, discards the weights.

Waking maps the cache at the same addresses, and vLLM does not register it again. So the rank keeps its worker, and only
has to end its copies first. Not every release tells a connector to do that.

Level 1 restores the same weights. Before level 2 the rank takes checksums of its models, and its weights are then in
doubt: they may be loaded again, and no block goes in or out. Before each step of a rank that is wholly awake, they are
compared. Equal ones end the doubt, and others retire the engine once it runs the model. That the files are
unchanged would prove nothing: on a CPU, vLLM's reload of a mixture of experts gives other weights than its first load.

Invariant: while the weights are in doubt, no block is copied, and none is computed unless the engine retires.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from kvpool.engine.stand_down import logger
from kvpool.engine.weights.checksums import ModelChecksums
from kvpool.engine.weights.state import WeightState

_ALL_MEMORY = ("weights", "kv_cache")  # vLLM's tags


class RankSleep:
    def __init__(self, end_copies: Callable[[], None], caches: Collection[torch.Tensor]) -> None:
        """`end_copies` is a method of the connector. This must keep neither it nor the cache alive."""
        self._end_copies = weakref.WeakMethod(end_copies)
        storages = {(cache.untyped_storage().data_ptr(), cache.untyped_storage().nbytes()) for cache in caches}
        self._cache_addresses = [range(start, start + size) for start, size in storages]
        self._asleep: set[str] = set()
        self._checksums: ModelChecksums | None = None

    def before_call(
        self, weights: WeightState, rank: Any, method: object, args: Sequence[Any], named: Mapping[str, Any]
    ) -> None:
        """Each of the methods that matter here has at most one argument."""
        argument = next(iter([*args, *named.values()]), None)
        if method == "sleep":
            self._finish_copies()
            if argument not in (None, 1) and not weights.changed and not weights.in_doubt:
                self._begin_doubt(weights, rank)
            self._asleep.update(_ALL_MEMORY)
        elif method == "discard":
            self._finish_copies()
            if "weights" in str(argument):
                weights.note_change()
            self._asleep.add("kv_cache")
        elif method == "wake_up":
            self._asleep.difference_update(_ALL_MEMORY if argument is None else argument)
        elif method in ("execute_model", "execute_dummy_batch") and weights.in_doubt and not weights.changed:
            # In a dummy batch, this rank's experts work for the other data parallel ranks.
            computes_blocks = method == "execute_dummy_batch" or bool(argument and argument.total_num_scheduled_tokens)
            self._compare(weights, rank, last_chance=computes_blocks)

    def _finish_copies(self) -> None:
        if end_copies := self._end_copies():
            end_copies()

    def _begin_doubt(self, weights: WeightState, rank: Any) -> None:
        weights.begin_doubt()
        if self._asleep:  # reading memory that is unmapped would end the engine
            weights.note_change()
            return
        try:
            self._checksums = ModelChecksums(_models(rank), skipped=self._cache_addresses, follows=_may_hold_weights)
        except Exception:
            logger.exception("kvpool: the weights have no checksums, so they will count as replaced.")
            weights.note_change()

    def _compare(self, weights: WeightState, rank: Any, *, last_chance: bool) -> None:
        assert self._checksums is not None
        try:
            difference = "what is still asleep" if self._asleep else self._checksums.difference_from(_models(rank))
        except Exception as error:
            difference = f"what could not be read ({type(error).__name__})"
        if difference is None:
            logger.info("kvpool: the weights are the same as before the sleep.")
            weights.end_doubt()
            self._checksums = None
        elif last_chance:
            logger.warning("kvpool: since the sleep, the model differs in %s.", difference)
            weights.note_change()


def _models(rank: Any) -> dict[str, Any]:
    return {"model": rank.get_model(), "draft": rank.get_draft_model()}


def _may_hold_weights(value: object) -> bool:
    """vLLM's quantization methods and attention back ends are no modules."""
    module = type(value).__module__
    return module.startswith("vllm.") and not module.startswith("vllm.config")
