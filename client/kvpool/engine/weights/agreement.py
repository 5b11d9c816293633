"""Check that the data parallel ranks of a mixture of experts run one model, before any of them uses the pool.

A rank's fingerprint names the files of its own pod, but its blocks are also computed by the experts of the other pods.
So each rank puts its model's name into a store that they share, and reads all the others'. That is no collective, so a
rank that lacks kvpool keeps the others from the pool, and holds up nothing else.
"""

from collections.abc import Callable
from typing import Protocol

from kvpool.engine.stand_down import Unsupported

PATIENCE_SECONDS = 3600  # for the slowest pod to read its weights
_POLL_SECONDS = 1


class Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...

    def check(self, keys: list[str], /) -> bool: ...

    def get(self, key: str, /) -> bytes: ...


def check_same_model(store: Store, name: str, *, rank: int, ranks: int, sleep: Callable[[float], None]) -> None:
    """Polls, since a wait in the store would hold up the engine's own use of that connection."""
    store.set(_key(rank), name)
    waited = 0
    for other in range(ranks):
        while not store.check([_key(other)]):
            if waited >= PATIENCE_SECONDS:
                raise Unsupported(
                    f"Data parallel rank {other} shares its experts with this one, but has not named its model. "
                    "Give all ranks the pool, and restart them."
                )
            sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
        if store.get(_key(other)).decode() != name:
            raise Unsupported(
                f"Data parallel rank {other} shares its experts with this one, but has other weights or another salt. "
                "Give all pods the same, and restart them."
            )


def _key(rank: int) -> str:
    return f"kvpool/model/{rank}"
