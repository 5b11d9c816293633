"""Decide whether an engine may attach, and know which ones are attached.

Handshakes are rare and may be slow, since the first one carves the pool. They take turns here, so that a check and what
follows from it see the same engines. The calls of attached engines and of peers never wait for such a turn.

Invariant: an engine has at most one connection whose calls are handled, and its carving stays in service for as long
as they are.
"""

import logging
import threading
import time
from typing import Protocol

from kvpool.protocol.messages import PROTOCOL, Attach, Identity, Refused
from kvpool_sidecar.cache.leases import Holder, HolderKind
from kvpool_sidecar.lifecycle import PoolLifecycle
from kvpool_sidecar.storage.shared_index import SharedIndex

MAX_IDENTITY_CHARACTERS = 1 << 13

_MOST_FINGERPRINTS = 16
_REFUSAL_SHOWN_SECONDS = 5.0  # a refused engine asks again far more often


class EngineConnection(Protocol):
    """One connection on the socket, as the registry sees it."""

    def is_abandoned(self) -> bool: ...

    def is_retired(self) -> bool: ...

    def admit(self, holder: Holder, index: SharedIndex) -> None:
        """Begin to handle its calls."""

    def hang_up(self) -> None:
        """Once this has returned, none of its calls is handled any more."""


class EngineRegistry:
    def __init__(self, lifecycle: PoolLifecycle) -> None:
        self.identity: Identity | None = None  # of the latest engine
        self.fingerprints: list[str] = []  # of the last few that have attached to this carving, the latest last
        self._lifecycle = lifecycle
        self._turn = threading.Lock()
        self._attached: dict[str, EngineConnection] = {}
        self._closed = self._engine_has_asked = False
        self._taken_fingerprint = ""  # of the blocks that were taken over before any engine had attached
        self._refusal, self._refused_at = "", -_REFUSAL_SHOWN_SECONDS

    @property
    def count(self) -> int:
        """Of the engines that use the pool. One that has stood down is attached, but does not."""
        return sum(not connection.is_retired() for connection in list(self._attached.values()))

    @property
    def fingerprint(self) -> str:
        """Of the pool's blocks, as far as is known."""
        return self.identity.fingerprint if self.identity else self._taken_fingerprint

    @property
    def refusal(self) -> str | None:
        """Why an engine is being refused."""
        return self._refusal if time.monotonic() - self._refused_at < _REFUSAL_SHOWN_SECONDS else None

    def attach(self, request: Attach, connection: EngineConnection) -> Refused | None:
        """Return None if it may map the pool. An engine is then admitted; a rank makes no calls, and is not listed."""
        with self._turn:
            # The engine may have attached since, on a later connection, and hold leases that this list lacks.
            if self._closed or connection.is_abandoned():
                raise ConnectionAbortedError
            if request.protocol != PROTOCOL:
                return self._refuse(
                    "The engine and its sidecar run different releases of kvpool. Use the same for both."
                )
            if not self._lifecycle.allocated:
                reason = self._lifecycle.memory_trouble or "The sidecar is allocating the pool."
                return Refused(reason, for_now=True, allocating=self._lifecycle.file.inode)
            if request.identity is None:
                return None
            return self._attach_engine(request, request.identity, connection)

    def prepare_to_take(self, fingerprint: str, block_bytes: int, *, carve: bool) -> int | None:
        """Return the pool's size if it may take a leaving pod's blocks of this kind.

        vLLM can take minutes to start, which no leaving pod can wait for. So an empty pool that no engine has asked for
        yet takes the first kind that it is offered, and drops those blocks if its engine turns out to be of another.
        """
        with self._turn:
            file = self._lifecycle.file
            if self._closed or not self._lifecycle.allocated or not fingerprint:
                return None
            is_carved_so = self._lifecycle.index is not None and file.header.block_bytes == block_bytes
            if self.identity is None and self._engine_has_asked:  # it may be waiting for open writes to end
                return None
            if self.fingerprint:
                return file.size if is_carved_so and fingerprint == self.fingerprint else None
            if self._lifecycle.has_blocks or self._lifecycle.objection_to(block_bytes):
                return None
            if carve:
                if not (is_carved_so or self._lifecycle.carve(block_bytes)):
                    return None
                self._taken_fingerprint = fingerprint
                self._lifecycle.begin_provisional()
            return file.size

    def detach(self, engine: str, connection: EngineConnection) -> None:
        """Its write leases run on, since a rank may still be copying."""
        with self._turn:
            connection.hang_up()
            if self._attached.get(engine) is connection:
                del self._attached[engine]
                logging.info("An engine detached.")

    def end_dead_writes(self) -> None:
        with self._turn:
            if self._lifecycle.allocated and not self._closed:
                self._lifecycle.end_dead_writes(attached=self._attached)

    def reset_pool(self) -> bool:
        """Return False while the pool is not open, since the blocks in its file would outlive the reset."""
        with self._turn:
            is_open = self._lifecycle.allocated and not self._closed
            if is_open:
                self._lifecycle.reset()
            return is_open

    def close(self) -> None:
        """Hang up first, so that no engine takes a call for done that came too late, such as a reset."""
        with self._turn:
            self._closed = True
            for connection in self._attached.values():
                connection.hang_up()
            if self._lifecycle.allocated:
                self._lifecycle.close()

    def _attach_engine(self, request: Attach, identity: Identity, connection: EngineConnection) -> Refused | None:
        self._engine_has_asked = True
        if earlier := self._attached.pop(request.engine, None):
            earlier.hang_up()
        if len(repr(identity)) > MAX_IDENTITY_CHARACTERS:
            return self._refuse(f"An engine's description may have {MAX_IDENTITY_CHARACTERS} characters. Shorten it.")
        self._lifecycle.account_for(request.engine, request.open_writes)
        self._lifecycle.end_dead_writes(attached=self._attached)
        if refused := self._carve_for(identity.block_bytes):
            return refused
        is_alike = self._taken_fingerprint in ("", identity.fingerprint)
        if not is_alike:
            logging.info("Dropped the blocks that were taken over, since the engine has another fingerprint.")
        self._lifecycle.end_provisional(keep_blocks=is_alike)
        self._taken_fingerprint = ""
        index = self._lifecycle.index
        assert index is not None, "the pool is carved"
        connection.admit(Holder(self._lifecycle.file.header.pool_id, HolderKind.ENGINE, request.engine), index)
        self._attached[request.engine], self.identity = connection, identity
        earlier_ones = [each for each in self.fingerprints[1 - _MOST_FINGERPRINTS :] if each != identity.fingerprint]
        self.fingerprints = [*earlier_ones, identity.fingerprint]
        logging.info("An engine attached, with fingerprint %r.", identity.fingerprint[:64])
        return None

    def _carve_for(self, block_bytes: int) -> Refused | None:
        present = self._lifecycle.file.header.block_bytes
        if self._lifecycle.index is not None and block_bytes == present:
            return None
        if self._attached:
            return self._refuse(
                f"This pool has blocks of {present} bytes while another engine is attached, "
                f"not of {block_bytes}. Use that size, or a sidecar of your own."
            )
        if objection := self._lifecycle.objection_to(block_bytes):
            return self._refuse(objection)
        self.fingerprints = []
        if not self._lifecycle.carve(block_bytes):
            return Refused("The pool cannot be carved while an earlier engine may be writing to it.", for_now=True)
        return None

    def _refuse(self, reason: str) -> Refused:
        if reason != self.refusal:
            logging.warning("Refused an engine. %s", reason)
        self._refusal, self._refused_at = reason, time.monotonic()
        return Refused(reason)
