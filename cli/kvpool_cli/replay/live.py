"""A real metaserver and real sidecars on loopback, with this process as the engine of each.

A client answers for a sick sidecar as an empty pool would. Here that would pass for a result, so it ends the run.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np

from kvpool.protocol.keys import KEY_BYTES, Indices, KeyMaker, Keys
from kvpool.protocol.layout import Bytes, size_for
from kvpool.protocol.messages import Identity, PoolInfo
from kvpool.session.mapping import Grant
from kvpool.session.session import Session
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import DaemonProcess, SidecarProcess
from kvpool_cli.replay.cases import Case, Study
from kvpool_cli.replay.driver import Counters, play
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import RedundancyCounts

BLOCK_BYTES = 512
MAX_SIDECARS = 64  # each is three processes, and about 200 MB
METHOD = f"Live daemons and their own counters. A block is {BLOCK_BYTES} real bytes, checked on every load."

_IDENTITY = Identity("replay", BLOCK_BYTES)
_PATIENCE_SECONDS = 60.0  # a busy machine should slow a replay down, and change no result
_WORD_SALTS = np.arange(BLOCK_BYTES // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


class ReplayFailed(Exception):
    pass


def replay_cases(study: Study, on_lookup: Callable[[], object]) -> Iterator[Case]:
    """Each size gets new sidecars. They are slow to start, so between policies they are only emptied."""
    if study.topology.nodes > MAX_SIDECARS:
        raise ReplayFailed(f"A replay starts at most {MAX_SIDECARS} sidecars. Use `kvpool simulate` for more.")
    roles = study.topology.roles
    for tokens in study.sizes:
        with Fleet() as fleet:
            metaserver = fleet.metaserver(start=False)
            for role in roles:
                fleet.sidecar("--role", role, size=size_for(study.slots(tokens), BLOCK_BYTES))
            for policy in study.policies:
                metaserver.flags = ["--policy", policy]
                metaserver.start()
                fleet.wait_ready()
                with attached(study.workload, metaserver, fleet.sidecars, roles=roles, policy=policy) as cluster:
                    outcome = play(study.workload, study.routes, cluster, on_lookup)
                yield Case(tokens, policy, outcome)
                for sidecar in fleet.sidecars:
                    sidecar.post("/v1/reset")
                metaserver.stop()


@contextmanager
def attached(
    workload: Workload, metaserver: DaemonProcess, sidecars: list[SidecarProcess], *, roles: list[Role], policy: str
) -> Iterator["LiveCluster"]:
    """Attach to sidecars of equal size, and wait until each has heard of the policy and of all the others."""
    share = POLICIES[policy].decode_share((role, 1) for role in roles)
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(
                closing(
                    Session(sidecar.socket, engine=uuid.uuid4().hex, identity=_IDENTITY, deadline=_PATIENCE_SECONDS)
                )
            )
            for sidecar in sidecars
        ]
        for sidecar, session in zip(sidecars, sessions, strict=True):
            _insist(sidecar, partial(_has_heard, session, PoolInfo(policy, sharing=True, decode_share=share)))
        yield LiveCluster(workload, metaserver, sidecars, sessions)


class LiveCluster:
    def __init__(
        self, workload: Workload, metaserver: DaemonProcess, sidecars: list[SidecarProcess], sessions: list[Session]
    ) -> None:
        self._metaserver, self._sidecars, self._sessions = metaserver, sidecars, sessions
        numbers = np.arange(workload.block_count, dtype="<u8")
        self._keys = KeyMaker(_IDENTITY.fingerprint, BLOCK_BYTES).derive(numbers.tobytes(), numbers.itemsize)
        self._unreported: dict[int, None] = {}  # a set, in the order of the changes
        self._awaiting_hints: set[int] = set()
        self._asked = 0
        self._counted_before = self._count()

    def load(self, node: int, blocks: Indices) -> None:
        session, keys = self._begin(node), self._keys.take(blocks, 0)
        grant = session.fetch(keys).result()
        if grant:
            loaded = self._slots(node, grant).take(grant.slots, 0)
            self._slots(node, grant)  # the lease held throughout
            session.release(grant, hit=True)
            if wrong := np.count_nonzero(loaded != _contents(keys[: grant.count])):
                raise ReplayFailed(f"Sidecar {node} served {wrong} wrong bytes. That is a bug in kvpool: report it.")
        session.add_stats(misses=len(keys) - (grant.count if grant else 0))
        self._asked += len(keys)

    def save(self, node: int, blocks: Indices) -> Indices:
        session, keys = self._begin(node), self._keys.take(blocks, 0)
        grant = session.reserve(keys)
        if grant is None:
            raise _lost(self._sidecars[node])
        self._slots(node, grant)[grant.slots] = _contents(keys.take(grant.new, 0))
        session.commit_soon(grant)
        return blocks.take(grant.new)

    def demote(self, node: int, blocks: Indices) -> None:
        self._sessions[node].demote(self._keys.take(blocks, 0))

    def decode_share(self, node: int) -> float | None:
        return self._sessions[node].pool_info.decode_share

    def settle(self) -> None:
        for node in self._unreported:
            self._flush(node)
            if POLICIES[self._sessions[node].pool_info.policy].sends_hints:
                self._awaiting_hints.update(other for other in range(len(self._sessions)) if other != node)
        self._unreported.clear()

    def redundancy(self) -> RedundancyCounts:
        found = self._metaserver.get("/v1/redundancy")
        return RedundancyCounts(found["blocks"], found["ownerRecords"], found["byOwners"])

    def counters(self) -> Counters:
        counters = Counters(*(now - before for now, before in zip(self._count(), self._counted_before, strict=True)))
        if counters.hits + counters.missed != self._asked:
            raise ReplayFailed(
                f"The sidecars counted {counters.hits + counters.missed:,} of {self._asked:,} blocks, so one must "
                "have restarted. Run it again with more free memory and CPU."
            )
        return counters

    def _begin(self, node: int) -> Session:
        """Hints only decide what a node evicts, so they can wait until its next step."""
        if node in self._awaiting_hints:
            self._flush(node)
        self._unreported[node] = None
        return self._sessions[node]

    def _flush(self, node: int) -> None:
        _insist(self._sidecars[node], self._sessions[node].sync_directory)
        self._awaiting_hints.discard(node)

    def _slots(self, node: int, grant: Grant) -> Bytes:
        mapping = self._sessions[node].attachment.mapping
        if mapping is None or (slots := mapping.blocks(grant)) is None:
            raise _lost(self._sidecars[node])
        return slots

    def _count(self) -> Counters:
        hits = missed = fetched = evicted = 0
        for sidecar in self._sidecars:
            status = sidecar.get("/v1/status")
            hits += status["stats"]["localHits"] + status["stats"]["peerHits"]
            missed += status["stats"]["misses"]
            fetched += status["stats"]["fetchedBytes"] // BLOCK_BYTES
            evicted += sum(block_class["evicted"] for block_class in status["classes"].values())
        return Counters(hits, missed, fetched, evicted)


def _contents(keys: Keys) -> Bytes:
    """Every word depends on the key and on its place, so a block that is another's, shifted or torn shows."""
    words = np.tile(keys, BLOCK_BYTES // KEY_BYTES) ^ _WORD_SALTS
    return words.view(np.uint8)


def _has_heard(session: Session, expected: PoolInfo) -> bool:
    return session.pool_info == expected


def _insist(sidecar: SidecarProcess, attempt: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not attempt():
        if not sidecar.running or time.monotonic() > deadline:
            raise _lost(sidecar)
        time.sleep(0.02)


def _lost(sidecar: SidecarProcess) -> ReplayFailed:
    last_words = " ".join(sidecar.log().splitlines()[-2:])
    return ReplayFailed(f"A sidecar stopped answering or lost its metaserver. Its log ends: {last_words}")
