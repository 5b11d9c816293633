"""The daemons' own pool and directory classes, joined by plain calls in place of sockets. No bytes move.

Eviction, the policy, the reports and the choice of a peer are the daemons' code. A load is simpler here than in a
sidecar: it takes one step, in which nothing fails and no deadline passes.
"""

import numpy as np

from kvpool.protocol.keys import Indices, Keys
from kvpool_cli.replay.driver import Counters
from kvpool_cli.replay.number_index import NumberIndex, numbered_keys
from kvpool_cli.replay.simulated_node import SimulatedNode
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory, RedundancyCounts
from kvpool_sidecar.fetch.routes import exclude_owner, first_choices, longest_run

_NANOSECONDS_PER_MS = 1_000_000


class SimulatedCluster:
    def __init__(
        self,
        workload: Workload,
        roles: list[Role],
        *,
        slots: int,
        policy: str,
        hand_over: bool = True,
        disk_rows: int = 0,
    ) -> None:
        self._keys = numbered_keys(workload.block_count)
        self._directory = Directory(POLICIES[policy], index_type=NumberIndex)
        self._slots, self._disk_rows, self._hand_over = slots, disk_rows, hand_over
        self._nodes = [SimulatedNode(self._directory, slots=slots, disk_rows=disk_rows) for _ in roles]
        self._by_member = {node.member: node for node in self._nodes}
        self._all_nodes = list(self._nodes)  # also those that have left
        self._share = POLICIES[policy].decode_share((role, slots) for role in roles)
        self._unreported = dict.fromkeys(self._nodes)  # a set, in the order of the changes
        self._now = self._lookups = self._hits = self._missed = self._fetched = self._disk_hits = 0
        self._sources: list[tuple[bool, bool]] = []  # of each block of a load: from a peer? from a disk?

    def advance(self, now_ms: int) -> None:
        self._now = now_ms * _NANOSECONDS_PER_MS
        for node in self._nodes:
            node.pool.slots.advance(self._now)

    def load(self, node: int, blocks: Indices) -> None:
        reader, keys = self._nodes[node], self._keys.take(blocks, 0)
        absent = (~reader.pool.has(keys)).nonzero()[0]
        served = self._serve(keys.take(absent, 0), to=reader) if len(absent) else 0
        prefix = keys[: absent[served]] if served < len(absent) else keys
        if served:
            write = reader.pool.reserve(prefix, fetched=True)
            reader.pool.commit(write)
            from_peers, from_disks = np.array(self._sources)[: len(write.slots)].sum(0).tolist()
            self._fetched, self._disk_hits, self._sources = self._fetched + from_peers, self._disk_hits + from_disks, []
            self._unreported[reader] = None
        hits = len(prefix) and reader.read(prefix, hit=True)
        self._lookups += 1
        self._hits += hits
        self._missed += len(keys) - hits

    def save(self, node: int, blocks: Indices) -> Indices:
        pool = self._nodes[node].pool
        write = pool.reserve(self._keys.take(blocks, 0))
        pool.commit(write)
        self._unreported[self._nodes[node]] = None
        return blocks.take(write.new)

    def demote(self, node: int, blocks: Indices) -> None:
        self._nodes[node].pool.finished_sending(self._keys.take(blocks, 0))

    def decode_share(self, node: int) -> float | None:
        return self._share

    def settle(self) -> None:
        self._deliver()
        for node in self._nodes:
            if node.disk:
                node.disk.write_due()

    def _deliver(self) -> None:
        if not self._unreported:
            return
        for node in self._unreported:
            node.report()
        self._unreported.clear()
        for node in self._nodes:
            node.apply_hints()

    def replace(self, node: int, *, surge: bool) -> int:
        self.settle()
        old = self._nodes.pop(node)
        if surge:
            self._join(node)
        handed_over = old.hand_over(self._nodes) if self._hand_over else 0
        old.leave()
        del self._by_member[old.member]
        if not surge:
            self._join(node)
        self.settle()
        return handed_over

    def redundancy(self) -> RedundancyCounts:
        return self._directory.redundancy()

    def counters(self) -> Counters:
        evicted = sum(node.pool.counts.evicted.total() for node in self._all_nodes)
        written = sum(node.disk.written for node in self._all_nodes if node.disk)
        return Counters(self._hits, self._missed, self._fetched, evicted, self._disk_hits, written)

    def _join(self, node: int) -> None:
        new = SimulatedNode(self._directory, slots=self._slots, disk_rows=self._disk_rows)
        new.pool.slots.advance(self._now)
        self._nodes.insert(node, new)
        self._by_member[new.member] = new
        self._all_nodes.append(new)
        self._unreported[new] = None

    def _serve(self, keys: Keys, *, to: SimulatedNode) -> int:
        """Return how many leading keys the peers and the disks supply."""
        owners = self._directory.owners(keys, asker=to.member)
        members = 64 * owners.shape[1]
        peer_disks = np.zeros(owners.shape[1], np.uint64)
        if to.disk:  # the members' disks follow their memories, and its own counts as one more memory
            owners[:, to.member // 64] |= (to.disk.index.find(keys) >= 0).astype(np.uint64) << np.uint64(to.member % 64)
            owners = np.hstack([owners, self._directory.owners(keys, asker=to.member, on_disk=True)])
            peer_disks = np.append(peer_disks, ~peer_disks)
        first = self._nodes[self._lookups % len(self._nodes)].member
        served = 0
        while served < len(keys) and (run := longest_run(first_choices(owners[served:], peer_disks), first=first)):
            owner, piece = self._by_member[run.member % members], keys[served : served + run.length]
            count = self._read(owner, piece, by=to, from_disk=owner is to or run.member >= members)
            served += count
            if count < run.length:  # evicted, and not reported yet
                exclude_owner(owners, run.member, among=slice(served, served + 1))
        return served

    def _read(self, owner: SimulatedNode, keys: Keys, *, by: SimulatedNode, from_disk: bool) -> int:
        if owner is by and owner.disk:
            count = owner.disk.use(keys)
        elif from_disk:
            count = owner.read_from_disk(keys)
            self._unreported[owner] = None
        else:
            count = owner.read(keys)
        self._sources += [(owner is not by, from_disk)] * count
        return count
