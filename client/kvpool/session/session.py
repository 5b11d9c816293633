"""An engine's calls to its sidecar, in batches of keys. The public client and the vLLM connector are built on these.

No call raises for a sidecar that is absent or sick: it answers as an empty pool would. After a missed deadline the
connection is cut, so later calls answer at once until the background thread has attached again.

Invariant: `_open_writes` lists every write lease whose slots a process of this engine may still touch.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol import deadlines, messages
from kvpool.protocol.keys import MAX_KEYS, NO_KEYS, Keys, Mask, unpack_keys
from kvpool.session.attachment import Attachment
from kvpool.session.bypass_counts import BypassCounts
from kvpool.session.connection import Call, Connection
from kvpool.session.dropped_saves import DroppedSaves
from kvpool.session.forgotten import Forgotten
from kvpool.session.mapping import Grant, Mapping
from kvpool.session.watch import PoolContents

T = TypeVar("T")
OnMapping = Callable[[Mapping, threading.Event], None] | None


class Located(NamedTuple):
    found: Mask  # in the local pool, or listed at a peer
    seconds: NDArray[np.float32]  # as in `messages.Found`
    on_disk: Mask


class OnDisk(NamedTuple):
    """As in `messages.DiskNews`."""

    keys: Keys
    present: Mask
    has_gap: bool
    has_more: bool


class Pending(Generic[T]):
    """A call whose answer is taken later. It is over after deadlines.REMOTE_CALL without progress."""

    def __init__(
        self,
        connection: Connection | None,
        call: Call | None,
        finish: Callable[[messages.Reply | None], T],
        abandon: Callable[[], None] = lambda: None,
    ) -> None:
        self._connection, self._call, self._finish, self._abandon = connection, call, finish, abandon

    @property
    def progress(self) -> messages.Progress | None:
        """As of the last `done`."""
        return self._call.progress if self._call else None

    def done(self) -> bool:
        """Never waits."""
        return self._connection is None or self._call is None or self._connection.settle(self._call, wait=False)

    def parts(self) -> Iterator[Grant]:
        """Wait for a fetch `in_parts`, and yield its blocks as they arrive, head first. See `messages.Progress`."""
        if self._connection is not None and self._call is not None:
            for part in self._connection.parts(self._call):
                yield _unpack_grant(self._call.id, part)

    def result(self) -> T:
        if self._connection is None or self._call is None:
            return self._finish(None)
        self._connection.settle(self._call, wait=True)
        if self._call.reply is None:
            self._abandon()
        return self._finish(self._call.reply)

    def cancel(self) -> None:
        """For a call whose result will not be taken."""
        if self._connection is not None and self._call is not None:
            self._connection.forget(self._call.id)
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
        bypassed: BypassCounts | None = None,
    ) -> None:
        self._writer, self._identity, self._deadline = _writer_name(engine), identity, deadline
        self._ids = itertools.count(1)
        self._pool_info = messages.PoolInfo()
        self._lookups = 0  # since the last `add_stats`
        self._open_writes: dict[int, Grant] = {}
        self._listed_writes: set[int] = set()  # told to the sidecar in the last handshake
        self._writes_lock = threading.Lock()
        self._dropped = DroppedSaves()
        self._retired = self.peers_are_slow = False
        self._forgotten: Forgotten | None = None  # what was in the pool at the last reset
        self._bypassed = bypassed
        self._resets_put_off = self._resets_made_up = 0  # a reset is owed while they differ. Each has one writer.
        self.attachment = Attachment(socket_path, introduce=self._introduce, probe=self._probe, on_mapping=on_mapping)
        self.attachment.start()

    @property
    def pool_info(self) -> messages.PoolInfo:
        """The pool's policy and whether it shares, as of half a second ago. Makes no call."""
        return self._pool_info if self.attachment.connection else messages.PoolInfo()

    def lookup(self, keys: Keys) -> Mask:
        """Say which keys are in the local pool. Makes no call, so it may not show the last commit yet."""
        self._lookups += 1
        present, index = np.zeros(len(keys), bool), self.attachment.index
        if index and self._connection_for_reads():
            present[:MAX_KEYS] = index.find(keys[:MAX_KEYS]) >= 0
        return self._less_forgotten(present, keys)

    def contents(self) -> PoolContents | None:
        """Return what `lookup` reads, or None while it finds nothing. Makes no call, and suits any thread."""
        mapping, index = self.attachment.mapping, self.attachment.index
        carving = mapping.table() if mapping and self._connection_for_reads() else None
        if carving is None or index is None:
            return None
        (pool_id, table), forgotten = carving, self._forgotten
        return PoolContents(table, index, forgotten if forgotten and forgotten.pool_id == pool_id else None)

    def locate(self, keys: Keys) -> Pending[Located]:
        """Changes nothing."""

        def finish(reply: messages.Reply | None) -> Located:
            located = _located(reply, len(keys))
            return located._replace(found=self._less_forgotten(located.found, keys))

        connection = self._connection_for_reads()
        call = self._start_slow(connection, next(self._ids), messages.Locate(_pack(keys)))
        return Pending(connection, call, finish)

    def follow_disk(self, keys: Keys) -> Pending[OnDisk | None]:
        """For one thread, which need not be the scheduler's. An answer that never comes leaves the connection alone."""
        connection = self._connection_for_reads()
        call = self._start_slow(connection, next(self._ids), messages.FollowDisk(_pack(keys)))
        return Pending(connection, call, _on_disk)

    def lease_for_read(self, keys: Keys) -> Grant | None:
        """Lease the leading keys that are in the local pool, to read them."""
        connection, lease = self._connection_for_reads(), self.new_lease()
        if connection is None:
            return None
        reply = self._call(connection, lease, messages.Load(_pack(keys), fetch=False), self._deadline)
        return self._read_grant(lease, reply)

    def new_lease(self) -> int:
        """Name a lease before asking for it, so that it can be ended even if the call that asks is interrupted."""
        return next(self._ids)

    def fetch(
        self, keys: Keys, *, lease: int | None = None, in_parts: bool = False, is_prompt: bool = False
    ) -> Pending[Grant | None]:
        """Like `lease_for_read`, once the sidecar has fetched from peers the leading keys that it lacks."""
        connection, lease = self._connection_for_reads(), lease or self.new_lease()
        load = messages.Load(_pack(keys), fetch=True, in_parts=in_parts, is_prompt=is_prompt)
        call = self._start_slow(connection, lease, load)
        return Pending(connection, call, lambda reply: self._read_grant(lease, reply), lambda: self.abandon_read(lease))

    def probe(self, keys: Keys) -> None:
        self._tell(messages.Probe(_pack(keys)))

    def note_peers_slow(self, slow: bool) -> None:
        """Tell the sidecar, and each later one."""
        if slow != self.peers_are_slow:
            self.peers_are_slow = slow
            self._tell(messages.PeersAreSlow(slow))

    def release(self, grant: Grant, *, hit: bool, seconds: float = 0.0, tokens: int = 0) -> None:
        """End a read lease. With `hit`, its blocks are counted: as peer hits if they were fetched since last used."""
        self._tell(messages.Release(grant.lease, hit, seconds, tokens))

    def abandon_read(self, lease: int) -> None:
        """End a read lease that may be granted, still on its way, ended already, or never asked for."""
        if connection := self.attachment.connection:
            connection.forget(lease)
        self._tell(messages.Release(lease, False))

    def reserve(
        self,
        keys: Keys,
        checkpoint: messages.Checkpoint | None = None,
        *,
        lease: int | None = None,
        retried: bool = False,
    ) -> Grant | None:
        """Lease slots for the absent keys, and hold the present ones. Every grant needs a `commit` or an `abort`."""
        connection, lease = self.attachment.connection, lease or self.new_lease()
        if connection is None:
            return None
        if self._forgotten and (stale := self._are_forgotten(keys)).any():
            connection.send(0, messages.Withdraw(_pack(keys[stale])), self._deadline)
        request = messages.Reserve(_pack(keys), checkpoint, retried)
        grant = _grant(lease, self._call(connection, lease, request, self._deadline))
        with self._writes_lock:
            # Once the connection is broken, a handshake may have left this lease out, and the sidecar freed its slots.
            if grant is None or connection.broken:
                return None
            self._open_writes[lease] = grant
        return grant

    def commit(self, grant: Grant) -> int:
        """Publish the written blocks. Return how many leading keys are now in the pool."""
        self._close_write(grant.lease)
        reply = self._ask(messages.Commit(grant.lease))
        return reply.count if isinstance(reply, messages.Counted) else 0

    def start_commit(self, grant: Grant) -> Pending[int]:
        """Like `commit`, with the answer to be taken later."""
        self._close_write(grant.lease)
        connection = self.attachment.connection
        call = self._start_slow(connection, next(self._ids), messages.Commit(grant.lease))
        return Pending(connection, call, lambda reply: reply.count if isinstance(reply, messages.Counted) else 0)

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
        self._tell(messages.FinishedSending(_pack(keys)))

    def end_claims(self, request: str) -> None:
        """Say that `request` saves no more checkpoints. Those it has kept stay, under the reclaim policy."""
        self._tell(messages.EndClaims(request))

    def add_stats(
        self, *, misses: int = 0, dropped: int = 0, skipped_fetches: int = 0, asked: Keys = NO_KEYS, found: int = 0
    ) -> None:
        lookups, self._lookups = self._lookups, 0
        self._tell(messages.AddStats(misses, lookups, dropped, {}, skipped_fetches, _pack(asked), found))

    def note_dropped(self, keys: Keys) -> None:
        """Give these saves up. Within half a second of being attached, those that the pool lacks are counted."""
        self._dropped.add(keys)

    def reset(self) -> None:
        """Forget the pool's blocks: now, or as soon as a sidecar answers. Until then, nothing is found in it.

        The pod's other engines keep them, until they reset too or this one saves a block anew.
        """
        connection = self.attachment.connection
        if connection:
            connection.send(0, messages.Reset(), self._deadline)
            # Only a later answer on the same connection shows that the reset was handled.
            if self._call(connection, next(self._ids), messages.GetPoolInfo(), self._deadline) is not None:
                self._forgotten = Forgotten.all_in(self.attachment.mapping)
                return
        self._resets_put_off += 1

    def retire(self) -> None:
        """Have the sidecar, and each later one, leave this engine out of those that use the pool."""
        self._retired = True
        self._tell(messages.Retire())

    def barrier(self) -> bool:
        """Wait until the sidecar has handled all earlier calls, and return whether it has."""
        return self._ask(messages.GetPoolInfo()) is not None

    def sync_directory(self) -> bool:
        """Wait until the directory has all of this pool's changes, and the hints in its answer are applied."""
        connection = self.attachment.connection
        call = self._start_slow(connection, next(self._ids), messages.Flush())
        return Pending(connection, call, lambda reply: reply == messages.Counted(1)).result()

    def close(self) -> None:
        self.attachment.close()

    def _introduce(self) -> messages.Attach:
        with self._writes_lock:
            self._listed_writes = set(self._open_writes)
            writes = [messages.OpenWrite(g.lease, g.pool_id, g.slots.tobytes()) for g in self._open_writes.values()]
        return messages.Attach(messages.PROTOCOL, self._writer, self._identity, writes)

    def _probe(self, connection: Connection) -> None:
        # A write that ended during the handshake had no connection to say so on.
        with self._writes_lock:
            ended = self._listed_writes - self._open_writes.keys()
            self._listed_writes -= ended
        for lease in ended:
            connection.send(0, messages.Abort(lease), deadlines.PROBE)
        if self._retired:
            connection.send(0, messages.Retire(), deadlines.PROBE)
        if self.peers_are_slow or self._pool_info.peers_are_slow:  # also mends a word that came out of order
            connection.send(0, messages.PeersAreSlow(self.peers_are_slow), deadlines.PROBE)
        resets_put_off = self._resets_put_off
        if resets_put_off != self._resets_made_up:
            connection.send(0, messages.Reset(), deadlines.PROBE)
        reply = self._call(connection, next(self._ids), messages.GetPoolInfo(), deadlines.PROBE)
        if not isinstance(reply, messages.PoolInfo):
            return
        if resets_put_off != self._resets_made_up:
            self._forgotten = Forgotten.all_in(self.attachment.mapping)
        self._pool_info, self._resets_made_up = reply, resets_put_off
        if (index := self.attachment.index) and (dropped := self._dropped.take(index)):
            connection.send(0, messages.AddStats(0, 0, dropped), deadlines.PROBE)
        if self._bypassed and (bypassed := self._bypassed.take()):
            connection.send(0, messages.AddStats(0, 0, bypassed=bypassed), deadlines.PROBE)

    def _connection_for_reads(self) -> Connection | None:
        """A connection can come up just after a reset was put off. The pool then still has the blocks."""
        return self.attachment.connection if self._resets_put_off == self._resets_made_up else None

    def _are_forgotten(self, keys: Keys) -> Mask:
        stale, forgotten, index = np.zeros(len(keys), bool), self._forgotten, self.attachment.index
        if forgotten and index:
            stale[:MAX_KEYS] = forgotten.among(index.find(keys[:MAX_KEYS]), self.attachment.mapping)
        return stale

    def _less_forgotten(self, present: Mask, keys: Keys) -> Mask:
        return present & ~self._are_forgotten(keys) if self._forgotten else present

    def _read_grant(self, lease: int, reply: messages.Reply | None) -> Grant | None:
        grant = _grant(lease, reply)
        if grant and self._forgotten and self._forgotten.any_in(grant):
            self.release(grant, hit=False)
            return None
        return grant

    def _close_write(self, lease: int) -> None:
        with self._writes_lock:
            self._open_writes.pop(lease, None)

    def _tell(self, request: messages.Request) -> None:
        if connection := self.attachment.connection:
            connection.send(0, request, self._deadline)

    def _ask(self, request: messages.Request) -> messages.Reply | None:
        connection = self.attachment.connection
        return self._call(connection, next(self._ids), request, self._deadline) if connection else None

    def _call(
        self, connection: Connection, call_id: int, request: messages.Request, deadline: float
    ) -> messages.Reply | None:
        return _reply_to(connection, connection.start(call_id, request, deadline))

    def _start_slow(self, connection: Connection | None, call_id: int, request: messages.Request) -> Call | None:
        if connection is None:
            return None
        call = connection.start(call_id, request, self._deadline)  # sending is local, and has the short deadline
        call.deadline += deadlines.REMOTE_CALL - call.patience
        call.patience = deadlines.REMOTE_CALL
        return call


def _reply_to(connection: Connection, call: Call) -> messages.Reply | None:
    connection.settle(call, wait=True)
    if call.reply is None:
        connection.cut()
    return call.reply


def _writer_name(engine: str) -> str:
    return hashlib.sha256(engine.encode()).hexdigest()[:32]


def _pack(keys: Keys) -> bytes:
    return keys[:MAX_KEYS].tobytes()


def _located(reply: messages.Reply | None, count: int) -> Located:
    located = Located(np.zeros(count, bool), np.zeros(count, np.float32), np.zeros(count, bool))
    if isinstance(reply, messages.Found):
        located.found[:MAX_KEYS] = np.frombuffer(reply.present, bool)
        if reply.seconds:
            located.seconds[:MAX_KEYS] = np.frombuffer(reply.seconds, np.float32)
        if reply.on_disk:
            located.on_disk[:MAX_KEYS] = np.frombuffer(reply.on_disk, bool)
    return located


def _on_disk(reply: messages.Reply | None) -> OnDisk | None:
    if not isinstance(reply, messages.DiskNews):
        return None
    return OnDisk(unpack_keys(reply.keys), np.frombuffer(reply.present, bool), reply.has_gap, reply.has_more)


def _grant(lease: int, reply: messages.Reply | None) -> Grant | None:
    return _unpack_grant(lease, reply) if isinstance(reply, messages.Granted) else None


def _unpack_grant(lease: int, reply: messages.Granted) -> Grant:
    slots, new = np.frombuffer(reply.slots, np.intp), np.frombuffer(reply.new, np.intp)
    return Grant(lease, reply.pool_id, reply.count, slots, np.frombuffer(reply.generations, np.uint64), new)
