"""A real metaserver and real sidecars on loopback, with this process as the engine of each.

A client answers for a sick sidecar as an empty pool would. Here that would pass for a result, so it ends the run.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from kvpool.protocol.keys import KEY_BYTES, Indices, KeyMaker, Keys
from kvpool.protocol.layout import Bytes, size_for
from kvpool.protocol.messages import Identity, PoolInfo
from kvpool.session.mapping import Grant
from kvpool.session.session import Session
from kvpool_cli.local.fleet import Fleet
from kvpool_cli.local.processes import SidecarProcess
from kvpool_cli.replay.cases import Case, Study
from kvpool_cli.replay.driver import Counters, Outcome, play
from kvpool_cli.replay.live_nodes import PATIENCE_SECONDS, Disks, LiveNodes, ReplayFailed, insist, lost
from kvpool_cli.replay.rollout import Rollout, RolloutOutcomes
from kvpool_cli.replay.workload import Workload
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import RedundancyCounts
from kvpool_sidecar.disk.format import disk_size_for

BLOCK_BYTES = 512
MAX_SIDECARS = 64  # each is three processes, and about 200 MB
METHOD = f"Live daemons and their own counters. A block is {BLOCK_BYTES} real bytes, checked on every load."

_IDENTITY = Identity("replay", BLOCK_BYTES)
_WORD_SALTS = np.arange(BLOCK_BYTES // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def replay_cases(study: Study, on_lookup: Callable[[], object]) -> Iterator[Case]:
    """Each size gets new sidecars. They are slow to start, so between runs they are only emptied."""
    if study.topology.nodes > MAX_SIDECARS:
        raise ReplayFailed(f"A replay starts at most {MAX_SIDECARS} sidecars. Use `kvpool simulate` for more.")
    for tokens, disk_tokens in study.capacities:
        with TemporaryDirectory(prefix="kvpool-disks-") as folder, Fleet() as fleet:
            size = size_for(study.slots(tokens), BLOCK_BYTES)
            disks = Disks(Path(folder), disk_size_for(study.slots(disk_tokens), BLOCK_BYTES)) if disk_tokens else None
            nodes = LiveNodes(fleet, study.topology.roles, size=size, disks=disks)
            for policy in study.policies:
                run = partial(_run, study, nodes, policy, on_lookup)
                outcome = run(None)
                if study.rollout is None:
                    yield Case(tokens, policy, outcome, disk_tokens=disk_tokens)
                    continue
                # A sidecar gets its flags as it starts, so each rollout brings those that the next one will stop.
                nodes.new_ones_hand_over = True
                without_hand_over = run(study.rollout)
                nodes.new_ones_hand_over = False
                with_hand_over = run(study.rollout)
                yield Case(tokens, policy, outcome, RolloutOutcomes(without_hand_over, with_hand_over), disk_tokens)


def _run(
    study: Study, nodes: LiveNodes, policy: str, on_lookup: Callable[[], object], rollout: Rollout | None
) -> Outcome:
    with nodes.serving(policy), closing(LiveCluster(study.workload, nodes, policy=policy)) as cluster:
        cluster.attach()
        replacements = rollout.replacements(cluster, study.topology.nodes) if rollout else []
        return play(study.workload, study.routes, cluster, on_lookup, replacements)


class LiveCluster:
    def __init__(self, workload: Workload, nodes: LiveNodes, *, policy: str) -> None:
        self._nodes, self._sidecars = nodes, nodes.sidecars
        self._sessions: dict[int, Session] = {}
        share = POLICIES[policy].decode_share((role, 1) for role in nodes.roles)
        self._pool_info = PoolInfo(
            policy, sharing=True, decode_share=share, disk_size=nodes.disks.size if nodes.disks else 0
        )
        numbers = np.arange(workload.block_count, dtype="<u8")
        self._keys = KeyMaker(_IDENTITY.fingerprint, BLOCK_BYTES).derive(numbers.tobytes(), numbers.itemsize)
        self._unreported: dict[int, None] = {}  # a set, in the order of the changes
        self._awaiting_hints: set[int] = set()
        self._asked = 0
        self._counted_before = _count(self._sidecars)
        self._counted_by_departed = _count([])

    def attach(self) -> None:
        """Attach to each sidecar that has no engine, and wait until all have heard of the policy and of each other."""
        for node, sidecar in enumerate(self._sidecars):
            if node not in self._sessions:
                self._sessions[node] = _session_on(sidecar)
        for node, sidecar in enumerate(self._sidecars):
            insist(sidecar, partial(_has_heard, self._sessions[node], self._pool_info))

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    def advance(self, now_ms: int) -> None:
        """Sidecars go by the machine's clock, on which the steps have the same order."""

    def load(self, node: int, blocks: Indices) -> None:
        session, keys = self._begin(node), self._keys.take(blocks, 0)
        grant = session.fetch(keys, is_prompt=True).result()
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
            raise lost(self._sidecars[node])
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
            if POLICIES[self._sessions[node].pool_info.policy].sends_hints or self._nodes.disks:
                self._awaiting_hints.update(other for other in range(len(self._sessions)) if other != node)
        self._unreported.clear()

    def replace(self, node: int, *, surge: bool) -> int:
        self._flush_all()
        self._counted_by_departed += _count([self._sidecars[node]])
        self._sessions.pop(node).close()
        old = self._sidecars[node]
        if surge:
            self._nodes.start_new(node)
            self._sessions[node] = _session_on(self._sidecars[node])
            self._flush(node)  # it is attached, and the directory knows
        handed_over = self._nodes.stop(old)
        if not surge:
            self._nodes.start_new(node)
        self.attach()
        self._flush_all()
        return handed_over

    def redundancy(self) -> RedundancyCounts:
        found = self._nodes.metaserver.get("/v1/redundancy")
        return RedundancyCounts(found["blocks"], found["ownerRecords"], found["byOwners"])

    def counters(self) -> Counters:
        self._nodes.require_healthy_disks()
        counters = Counters(*(_count(self._sidecars) + self._counted_by_departed - self._counted_before).tolist())
        if counters.hits + counters.missed != self._asked:
            raise ReplayFailed(
                f"The sidecars counted {counters.hits + counters.missed:,} of {self._asked:,} blocks, so one must "
                "have restarted. Run it again with more free memory and CPU."
            )
        return counters

    def _begin(self, node: int) -> Session:
        """Hints only decide what a node and its disk evict, so they can wait until its next step."""
        if node in self._awaiting_hints:
            self._flush(node)
        self._unreported[node] = None
        return self._sessions[node]

    def _flush_all(self) -> None:
        self.settle()
        for node in self._sessions:
            self._flush(node)

    def _flush(self, node: int) -> None:
        insist(self._sidecars[node], self._sessions[node].sync_directory)
        self._awaiting_hints.discard(node)

    def _slots(self, node: int, grant: Grant) -> Bytes:
        mapping = self._sessions[node].attachment.mapping
        if mapping is None or (slots := mapping.blocks(grant)) is None:
            raise lost(self._sidecars[node])
        return slots


def _session_on(sidecar: SidecarProcess) -> Session:
    return Session(sidecar.socket, engine=uuid.uuid4().hex, identity=_IDENTITY, deadline=PATIENCE_SECONDS)


def _count(sidecars: list[SidecarProcess]) -> NDArray[np.int64]:
    """Return their totals, in the order of `Counters`."""
    hits = missed = fetched = evicted = disk_hits = disk_written = 0
    for sidecar in sidecars:
        status = sidecar.get("/v1/status")
        hits += status["stats"]["localHits"] + status["stats"]["peerHits"]
        missed += status["stats"]["misses"]
        fetched += status["stats"]["fetchedBytes"] // BLOCK_BYTES
        evicted += sum(block_class["evicted"] for block_class in status["classes"].values())
        disk_hits += status["stats"]["diskHits"]
        disk_written += status["stats"]["diskWritten"]
    return np.array([hits, missed, fetched, evicted, disk_hits, disk_written])


def _contents(keys: Keys) -> Bytes:
    """Every word depends on the key and on its place, so a block that is another's, shifted or torn shows."""
    words = np.tile(keys, BLOCK_BYTES // KEY_BYTES) ^ _WORD_SALTS
    return words.view(np.uint8)


def _has_heard(session: Session, expected: PoolInfo) -> bool:
    return session.pool_info == expected
