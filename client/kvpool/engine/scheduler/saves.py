"""Take blocks from the device to the pool: lease slots, order the copy, commit, and try again if any of that fails.

A copy runs in the background while the engine goes on. It is right only if the block still holds its key's bytes, and
one wrong block would reach every pod. A save does not belong to its request, which may end or be preempted first, and
it holds no device block, so it never causes a preemption. It relies on one rule of vLLM's: a full block keeps its bytes
until the block pool hands it out again, or the cache is cleared. Tokens that are appended to a partly saved block do no
harm, since its key covers only those that no longer change. Nor do rejected draft tokens, which have no keys.

A save waits if the sidecar is away, no slot is free of leases, the step has spent its budget, the content of its LoRA
adapter is not known yet, or its copy or commit fails. It is tried again while its bytes last. Its blocks are counted as
dropped, if the pool turns out to lack them, when:

- their device blocks are handed out again, or the cache is cleared;
- `MAX_ATTEMPTS` have reached the sidecar, over 1.5 s or more;
- the engine has no request left, and the sidecar has been away for `deadlines.SIDECAR_AWAY`.

A reset of the pool discards the saves under way without counting them. A request that lives through it saves what it
still holds. The saves of an adapter that has changed are discarded in the same way.

Invariant: a save names a device block only until that block is handed out. A copy that may still be reading it is
flushed before that step writes anything.
Invariant: a write lease ends only when every rank has reported its copy.
Invariant: each offered block ends up in the pool or is counted as dropped, unless its save is discarded first.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpool.engine.scheduler.loras import LoraBlocks
from kvpool.engine.scheduler.pool_handle import Clock, PoolHandle, StepBudget
from kvpool.engine.scheduler.view import BlockKey
from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys
from kvpool.protocol.messages import Checkpoint
from kvpool.session.mapping import Grant
from kvpool.session.session import Pending

MAX_ATTEMPTS = 5  # that reach the sidecar

_FIRST_RETRY_SECONDS = 0.1  # doubled after each attempt


class DeviceBlock(NamedTuple):
    position: int  # the token at which the block ends
    number: int  # in the engine's block pool


@dataclass(eq=False)
class RequestSaves:
    """What the saves of one request have in common."""

    name: str
    on_saved: Callable[[Keys], None]  # gets the blocks that were new to the pool
    lora: LoraBlocks | None = None
    positions: dict[BlockKey, int] = field(default_factory=dict)  # of all keys reserved so far, less checkpoints
    calls: int = 0  # that reserved those
    has_claims: bool = False  # on decode checkpoints
    open_saves: int = 0
    finished: bool = False

    @property
    def has_keys(self) -> bool:
        """The pool's keys include the content of the request's adapter."""
        return self.lora is None or self.lora.content is not None


@dataclass(eq=False)
class Save:
    """Blocks that were offered together. `sources` has the head of the prefix first."""

    request_saves: RequestSaves
    sources: dict[BlockKey, DeviceBlock]
    is_state: bool = False  # each request names a recurrent state itself, to claim it, even one that another writes
    checkpoint: Checkpoint | None = None
    lost: list[BlockKey] = field(default_factory=list)  # keys whose blocks are gone
    attempts: int = 0
    due: float = 0.0  # the time before which it is not tried again


class CopyOrder(NamedTuple):
    """An order to the ranks: `blocks[i]` has the bytes of `keys[i]`, and goes into `grant.slots[i]`."""

    job: int
    keys: list[BlockKey]
    blocks: list[int]
    grant: Grant


@dataclass
class _Attempt:
    save: Save
    grant: Grant
    named: int  # how many keys
    new_keys: Keys
    copy: CopyOrder | None = None
    reports_due: int = 0
    failed: bool = False
    void: bool = False  # the pool was reset, the engine retired or the adapter changed since it began


class SaveQueue:
    pool: PoolHandle | None = None  # may be set from another thread

    def __init__(self, *, ranks: int, next_job: Callable[[], int], clock: Clock) -> None:
        self._ranks, self._next_job, self._clock = ranks, next_job, clock
        self._budget = StepBudget(clock)
        self._waiting: dict[Save, None] = {}
        self._waiting_on: dict[int, dict[BlockKey, Save]] = {}  # by device block, which bounds what can wait
        self._copying: dict[int, _Attempt] = {}
        self._being_copied: set[BlockKey] = set()
        self._committing: deque[tuple[_Attempt, Pending[int]]] = deque()
        self._away_since: float | None = None
        self._patient = True  # until the sidecar has been away for too long
        self._dropped_early = 0  # before there was a pool to tell, or keys to tell it

    def need_steps(self) -> bool:
        """Whether the engine must go on stepping. Time alone never changes this, since a step must follow up."""
        may_start = self._patient and any(save.request_saves.has_keys for save in self._waiting)
        return bool(self._copying or self._committing or may_start)

    def offer_late(self, saves: Iterable[Save]) -> None:
        """Take blocks between two steps. Their bytes are on the device once the steps so far have run."""
        for save in saves:
            self._open(save)
            self._wait(save)

    def finish(self, request_saves: RequestSaves) -> None:
        request_saves.finished = True
        self._settle(request_saves)

    def step(self, handed_out: Set[int], offers: Iterable[Save], *, idle: bool) -> tuple[list[CopyOrder], set[int]]:
        """Return the copies to start, and the jobs that must end before this step writes to the device.

        The step may write to the blocks that were `handed_out`. The blocks of `offers` have their bytes after it.
        """
        self._budget.renew()
        self._confirm_commits()
        copies = self._start_waiting()  # the last chance for those whose blocks were handed out
        flush = {job for job, attempt in self._copying.items() if _reads(attempt, handed_out)}
        self._lose(handed_out)
        for save in offers:
            self._open(save)
            copies += self._start(save)
        self._watch_sidecar()
        if idle and not self._patient:
            self._lose(set(self._waiting_on))
        return copies, flush

    def take_reports(self, completed: Mapping[int, int], failed: Collection[int]) -> dict[int, int]:
        """`completed` says how many ranks have ended each job. Return the part of it that is not about saves."""
        others = {}
        for job, ranks in completed.items():
            if (attempt := self._copying.get(job)) is None:
                others[job] = ranks
                continue
            attempt.reports_due -= ranks
            attempt.failed |= job in failed
            if not attempt.reports_due:
                self._copied(self._copying.pop(job))
        return others

    def forget_device(self) -> None:
        """vLLM has cleared its cache, and may now give the memory away, as for sleep."""
        self._lose(set(self._waiting_on))
        for attempt in self._attempts():
            attempt.save.lost += attempt.save.sources
            attempt.save.sources = {}

    def void(self) -> None:
        """Store nothing that was offered so far. A copy keeps its slots until it ends."""
        waiting, self._waiting, self._waiting_on = self._waiting, {}, {}
        for save in waiting:
            self._end(save)
        for attempt in self._attempts():
            attempt.void = True
        self._being_copied.clear()

    def void_lora(self, lora: LoraBlocks) -> None:
        """Like `void`, for the saves of one adapter."""
        for save in [save for save in self._waiting if save.request_saves.lora is lora]:
            self._stop_waiting(save)
            self._end(save)
        for attempt in self._copying.values():
            if attempt.save.request_saves.lora is lora and attempt.copy and not attempt.void:
                self._being_copied.difference_update(attempt.copy.keys)
        for attempt in self._attempts():
            attempt.void |= attempt.save.request_saves.lora is lora

    def _attempts(self) -> list[_Attempt]:
        return [*self._copying.values(), *(attempt for attempt, _ in self._committing)]

    def _reachable_pool(self) -> PoolHandle | None:
        pool = self.pool
        return pool if pool and pool.session.attachment.connection and not self._budget.is_spent else None

    def _start_waiting(self) -> list[CopyOrder]:
        copies: list[CopyOrder] = []
        now = self._clock()
        for save in list(self._waiting) if self._reachable_pool() else ():
            if save.due <= now and save.request_saves.has_keys and self._reachable_pool():
                self._stop_waiting(save)
                copies += self._start(save)
        return copies

    def _start(self, save: Save) -> list[CopyOrder]:
        if (pool := self._reachable_pool()) is None or not save.request_saves.has_keys:
            self._wait(save)
            return []
        keys = [key for key in save.sources if save.is_state or key not in self._being_copied]
        if not keys:
            self._end(save)
            return []
        pool_keys = pool.for_lora(save.request_saves.lora).maker.derive_each(keys)
        with self._budget.spending():
            grant = pool.session.reserve(pool_keys, save.checkpoint, retried=True)
        if grant is None:
            self._retry(save)
            return []
        _note_named(save, keys)
        attempt = _Attempt(save, grant, len(keys), pool_keys[grant.new])
        if not len(grant.new):
            pool.session.commit_soon(grant)
            self._conclude(attempt, grant.count)
            return []
        new = [keys[at] for at in grant.new.tolist()]
        attempt.copy = CopyOrder(self._next_job(), new, [save.sources[key].number for key in new], grant)
        attempt.reports_due = self._ranks
        self._copying[attempt.copy.job] = attempt
        self._being_copied.update(new)
        return [attempt.copy]

    def _copied(self, attempt: _Attempt) -> None:
        assert self.pool is not None
        assert attempt.copy is not None
        if not attempt.void:
            self._being_copied.difference_update(attempt.copy.keys)
        if attempt.failed or attempt.void:
            self.pool.session.abort(attempt.grant)
            self._conclude(attempt, 0)
        else:
            self._committing.append((attempt, self.pool.session.start_commit(attempt.grant)))
            attempt.save.request_saves.on_saved(attempt.new_keys)

    def _confirm_commits(self) -> None:
        """A commit is lost with its connection, or with its daemon."""
        while self._committing and self._committing[0][1].done():
            attempt, stored = self._committing.popleft()
            self._conclude(attempt, stored.result())

    def _conclude(self, attempt: _Attempt, stored: int) -> None:
        if stored < attempt.named and not attempt.void:
            self._retry(attempt.save)
        else:
            self._end(attempt.save)

    def _retry(self, save: Save) -> None:
        self._drop_lost(save)
        save.due = self._clock() + _FIRST_RETRY_SECONDS * 2**save.attempts
        save.attempts += 1
        if save.attempts < MAX_ATTEMPTS:
            self._wait(save)
        else:
            self._count_dropped(save, list(save.sources))
            self._end(save)

    def _wait(self, save: Save) -> None:
        # Requests with a common prefix offer the same blocks, and one of them is enough.
        save.sources = {
            key: source
            for key, source in save.sources.items()
            if self._waiting_on.setdefault(source.number, {}).setdefault(key, save) is save
        }
        if save.sources:
            self._waiting[save] = None
        else:
            self._end(save)

    def _stop_waiting(self, save: Save) -> None:
        del self._waiting[save]
        for key, source in save.sources.items():
            del self._waiting_on[source.number][key]
            if not self._waiting_on[source.number]:
                del self._waiting_on[source.number]

    def _lose(self, blocks: Set[int]) -> None:
        if not blocks:
            return
        dropped: dict[Save, list[BlockKey]] = {}
        for block in blocks if self._waiting_on else ():
            for key, save in self._waiting_on.pop(block, {}).items():
                dropped.setdefault(save, []).append(key)
                del save.sources[key]
                if not save.sources:
                    del self._waiting[save]
                    self._end(save)
        for save, keys in dropped.items():
            self._count_dropped(save, keys)
        for save in (attempt.save for attempt in self._attempts()):
            for key in [key for key, source in save.sources.items() if source.number in blocks]:
                del save.sources[key]
                save.lost.append(key)

    def _watch_sidecar(self) -> None:
        now = self._clock()
        if self.pool and self.pool.session.attachment.connection:
            self._away_since = None
            if self._dropped_early:
                self.pool.session.add_stats(dropped=self._dropped_early)
                self._dropped_early = 0
        elif self._away_since is None:
            self._away_since = now
        self._patient = self._away_since is None or now - self._away_since < deadlines.SIDECAR_AWAY

    def _drop_lost(self, save: Save) -> None:
        self._count_dropped(save, save.lost)
        save.lost = []

    def _count_dropped(self, save: Save, keys: list[BlockKey]) -> None:
        if not self.pool or not save.request_saves.has_keys:
            self._dropped_early += len(keys)
        elif keys:
            self.pool.session.note_dropped(self.pool.for_lora(save.request_saves.lora).maker.derive_each(keys))

    def _open(self, save: Save) -> None:
        save.request_saves.open_saves += 1
        self._drop_lost(save)

    def _end(self, save: Save) -> None:
        save.request_saves.open_saves -= 1
        self._settle(save.request_saves)

    def _settle(self, request_saves: RequestSaves) -> None:
        if not request_saves.finished or request_saves.open_saves:
            return
        if self.pool and request_saves.has_claims:
            self.pool.session.end_claims(request_saves.name)
        if request_saves.calls > 1 and (pool := self._reachable_pool()):
            # Saves go from head to tail, so the head would be reclaimed first, leaving the rest useless. Reverse that.
            head_first = sorted(request_saves.positions, key=request_saves.positions.__getitem__)
            keys = pool.for_lora(request_saves.lora).maker.derive_each(head_first)
            with self._budget.spending():
                if grant := pool.session.lease_for_read(keys):
                    pool.session.release(grant, hit=False)


def _reads(attempt: _Attempt, blocks: Set[int]) -> bool:
    return bool(blocks) and attempt.copy is not None and not blocks.isdisjoint(attempt.copy.blocks)


def _note_named(save: Save, keys: list[BlockKey]) -> None:
    if save.checkpoint:
        save.request_saves.has_claims = True
    else:
        save.request_saves.positions.update((key, save.sources[key].position) for key in keys)
        save.request_saves.calls += 1
