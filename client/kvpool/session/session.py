"""An engine's calls to its sidecar, in batches of keys. The public client and the vLLM connector are built on these.

No call raises for a sidecar that is absent or sick: it answers as an empty pool would. After a missed deadline the
connection is cut, so later calls answer at once until the background thread has attached again.

Invariant: `_open_writes` lists every write lease whose slots a process of this engine may still touch.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from kvpool.protocol import messages
from kvpool.protocol.keys import MAX_KEYS, Keys, Mask
from kvpool.session.attachment import Attachment
from kvpool.session.connection import Call, Link
from kvpool.session.dropped_saves import DroppedSaves
from kvpool.session.mapping import Grant, Mapping

T = TypeVar("T")
OnMapping = Callable[[Mapping, threading.Event], None] | None

SLOW_CALL_SECONDS = 4.5  # without progress, for calls that involve other machines
_PROBE_DEADLINE_SECONDS = 2.0


class Pending(Generic[T]):
    """A call that involves other machines. It is over after SLOW_CALL_SECONDS without progress."""

    def __init__(
        self,
        link: Link | None,
        call: Call | None,
        finish: Callable[[messages.Reply | None], T],
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        self._link, self._call, self._finish, self._abandon = link, call, finish, abandon

    def done(self) -> bool:
        """Never waits."""
        return self._link is None or self._call is None or self._link.settle(self._call, wait=False)

    def result(self) -> T:
        if self._link is None or self._call is None:
            return self._finish(None)
        self._link.settle(self._call, wait=True)
        if self._call.reply is None:
            self._abandon()
        return self._finish(self._call.reply)

    def cancel(self) -> None:
        """For a call whose result will not be taken."""
        if self._link is not None and self._call is not None:
            self._link.forget(self._call.id)
            self._abandon()


def attach_rank(socket_path: str, *, engine: str, on_mapping: OnMapping = Mapping.prefault) -> Attachment:
    """Map the pool in a process that copies for the Session of the same `engine`."""
    hello = messages.Attach(messages.PROTOCOL, _writer_name(engine), None, [])
    attachment = Attachment(socket_path, introduce=lambda: hello, on_mapping=on_mapping)
    attachment.start()
    return attachment


class Session:
    """`engine` names one start of one engine, and is never used again. `deadline` bounds each local call.

    The keys of a call are distinct, head of the prefix first. Those past MAX_KEYS count as absent.
    """

    def __init__(
        self,
        socket_path: str,
        *,
        engine: str,
        identity: messages.Identity,
        deadline: float,
        on_mapping: OnMapping = Mapping.prefault,
    ) -> None:
        self._writer, self._identity, self._deadline = _writer_name(engine), identity, deadline
        self._ids = itertools.count(1)
        self._terms = messages.Terms()
        self._lookups = 0  # since the last tally
        self._open_writes: dict[int, Grant] = {}
        self._listed_writes: set[int] = set()  # told to the sidecar in the last handshake
        self._writes_lock = threading.Lock()
        self._dropped, self._owes_reset = DroppedSaves(), False
        self.attachment = Attachment(socket_path, introduce=self._introduce, probe=self._probe, on_mapping=on_mapping)
        self.attachment.start()

    @property
    def terms(self) -> messages.Terms:
        """The pool's policy and whether it shares, as of half a second ago. Makes no call."""
        return self._terms if self.attachment.link else messages.Terms()

    def lookup(self, keys: Keys) -> Mask:
        """Say which keys are in the local pool. Makes no call, so it may not show the last commit yet."""
        self._lookups += 1
        present, index = np.zeros(len(keys), bool), self.attachment.index
        if index and self.attachment.link:
            present[:MAX_KEYS] = index.find(keys[:MAX_KEYS]) >= 0
        return present

    def locate(self, keys: Keys) -> Pending[Mask]:
        """Say which keys are in the local pool or listed at a peer. Changes nothing."""
        link = self.attachment.link
        call = self._start_slow(link, next(self._ids), messages.Locate(_pack(keys)))
        return Pending(link, call, lambda reply: _found(reply, len(keys)))

    def pin(self, keys: Keys) -> Grant | None:
        """Lease the leading keys that are in the local pool, to read them."""
        return _grant(*self._ask(messages.Load(_pack(keys), fetch=False)))

    def new_lease(self) -> int:
        """Name a lease before asking for it, so that it can be ended even if the call that asks is interrupted."""
        return next(self._ids)

    def fetch(self, keys: Keys, *, lease: int | None = None) -> Pending[Grant | None]:
        """Like `pin`, once the sidecar has fetched from peers the leading keys that it lacks."""
        link, lease = self.attachment.link, lease or self.new_lease()
        call = self._start_slow(link, lease, messages.Load(_pack(keys), fetch=True))
        return Pending(link, call, lambda reply: _grant(lease, reply), lambda: self.abandon_read(lease))

    def release(self, grant: Grant, *, hit: bool) -> None:
        """End a read lease. With `hit`, its blocks are counted: as peer hits if they were fetched since last used."""
        self._tell(messages.Release(grant.lease, hit))

    def abandon_read(self, lease: int) -> None:
        """End a read lease that may be granted, still on its way, ended already, or never asked for."""
        if link := self.attachment.link:
            link.forget(lease)
        self._tell(messages.Release(lease, False))

    def reserve(
        self,
        keys: Keys,
        checkpoint: messages.Checkpoint | None = None,
        *,
        lease: int | None = None,
        retried: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Grant | None:
        """Lease slots for the absent keys, and hold the present ones. Every grant needs a `commit` or an `abort`."""
        link, lease = self.attachment.link, lease or self.new_lease()
        if link is None:
            return None
        call = link.start(lease, messages.Reserve(_pack(keys), checkpoint, retried), self._deadline)
        meanwhile()
        grant = _grant(lease, _reply_to(link, call))
        with self._writes_lock:
            # Once the link is broken, a handshake may have left this lease out, and the sidecar freed its slots.
            if grant is None or link.broken:
                return None
            self._open_writes[lease] = grant
        return grant

    def commit(self, grant: Grant) -> int:
        """Publish the written blocks. Return how many leading keys are now in the pool."""
        self._close_write(grant.lease)
        reply = self._ask(messages.Commit(grant.lease))[1]
        return reply.count if isinstance(reply, messages.Counted) else 0

    def start_commit(self, grant: Grant) -> Pending[int]:
        """Like `commit`, with the answer to be taken later."""
        self._close_write(grant.lease)
        link = self.attachment.link
        call = self._start_slow(link, next(self._ids), messages.Commit(grant.lease))
        return Pending(link, call, lambda reply: reply.count if isinstance(reply, messages.Counted) else 0)

    def commit_soon(self, grant: Grant) -> None:
        """Like `commit`, without waiting."""
        self._close_write(grant.lease)
        self._tell(messages.Commit(grant.lease))

    def abort(self, grant: Grant) -> None:
        """Give the slots back. No process may write to them from now on."""
        self.abandon_write(grant.lease)

    def abandon_write(self, lease: int) -> None:
        """Like `abort`, for a lease that may be granted, still on its way, ended already, or never asked for."""
        self._close_write(lease)
        self._tell(messages.Abort(lease))

    def demote(self, keys: Keys) -> None:
        self._tell(messages.Demote(_pack(keys)))

    def end_claims(self, request: str) -> None:
        """Say that `request` saves no more checkpoints. Those it has kept stay, under the reclaim policy."""
        self._tell(messages.EndClaims(request))

    def tally(self, *, misses: int = 0, dropped: int = 0) -> None:
        lookups, self._lookups = self._lookups, 0
        self._tell(messages.Tally(misses, lookups, dropped))

    def note_dropped(self, keys: Keys) -> None:
        """Give these saves up. Within half a second of being attached, those that the pool lacks are counted."""
        self._dropped.add(keys)

    def reset(self) -> None:
        """Empty the pool: now, or before the next connection is used."""
        self._tell(messages.Reset())
        if not self.barrier():  # without which the next lookup could still find the blocks
            self._owes_reset = True

    def barrier(self) -> bool:
        """Wait until the sidecar has handled all earlier calls, and return whether it has."""
        return self._ask(messages.GetTerms())[1] is not None

    def flush(self) -> bool:
        """Wait until the directory has all of this pool's changes, and the hints in its answer are applied."""
        link = self.attachment.link
        call = self._start_slow(link, next(self._ids), messages.Flush())
        return Pending(link, call, lambda reply: reply == messages.Counted(1)).result()

    def close(self) -> None:
        self.attachment.close()

    def _introduce(self) -> messages.Attach:
        with self._writes_lock:
            self._listed_writes = set(self._open_writes)
            writes = [messages.OpenWrite(g.lease, g.pool_id, g.slots.tobytes()) for g in self._open_writes.values()]
        return messages.Attach(messages.PROTOCOL, self._writer, self._identity, writes)

    def _probe(self, link: Link) -> None:
        # A write that ended during the handshake had no link to say so on.
        with self._writes_lock:
            ended = self._listed_writes - self._open_writes.keys()
            self._listed_writes -= ended
        for lease in ended:
            link.send(0, messages.Abort(lease), _PROBE_DEADLINE_SECONDS)
        if resetting := self._owes_reset:
            link.send(0, messages.Reset(), _PROBE_DEADLINE_SECONDS)
        reply = self._call(link, next(self._ids), messages.GetTerms(), _PROBE_DEADLINE_SECONDS)
        if not isinstance(reply, messages.Terms):
            return
        self._terms = reply
        if resetting:
            self._owes_reset = False
        if (index := self.attachment.index) and (dropped := self._dropped.take(index)):
            link.send(0, messages.Tally(0, 0, dropped), _PROBE_DEADLINE_SECONDS)

    def _close_write(self, lease: int) -> None:
        with self._writes_lock:
            self._open_writes.pop(lease, None)

    def _tell(self, request: messages.Request) -> None:
        if link := self.attachment.link:
            link.send(0, request, self._deadline)

    def _ask(self, request: messages.Request) -> tuple[int, messages.Reply | None]:
        link, call_id = self.attachment.link, next(self._ids)
        return call_id, self._call(link, call_id, request, self._deadline) if link else None

    def _call(self, link: Link, call_id: int, request: messages.Request, deadline: float) -> messages.Reply | None:
        return _reply_to(link, link.start(call_id, request, deadline))

    def _start_slow(self, link: Link | None, call_id: int, request: messages.Request) -> Call | None:
        if link is None:
            return None
        call = link.start(call_id, request, self._deadline)  # sending is local, and has the short deadline
        call.deadline += SLOW_CALL_SECONDS - call.patience
        call.patience = SLOW_CALL_SECONDS
        return call


def _reply_to(link: Link, call: Call) -> messages.Reply | None:
    link.settle(call, wait=True)
    if call.reply is None:
        link.cut()
    return call.reply


def _writer_name(engine: str) -> str:
    return hashlib.sha256(engine.encode()).hexdigest()[:32]


def _pack(keys: Keys) -> bytes:
    return keys[:MAX_KEYS].tobytes()


def _found(reply: messages.Reply | None, count: int) -> Mask:
    present = np.zeros(count, bool)
    if isinstance(reply, messages.Found):
        present[:MAX_KEYS] = np.frombuffer(reply.present, bool)
    return present


def _grant(lease: int, reply: messages.Reply | None) -> Grant | None:
    if not isinstance(reply, messages.Granted):
        return None
    slots, new = np.frombuffer(reply.slots, np.intp), np.frombuffer(reply.new, np.intp)
    return Grant(lease, reply.pool_id, reply.count, slots, np.frombuffer(reply.generations, np.uint64), new)
