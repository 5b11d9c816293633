"""The daemons' own pool and directory classes, joined by plain calls in place of sockets. No bytes move.

Eviction, the policy, the reports and the choice of a peer are the daemons' code. A load is simpler here than in a
sidecar: it takes one step, in which nothing fails and no deadline passes.
"""

from kvpool.protocol.keys import Indices, Keys
from kvpool_cli.replay.driver import Counters
from kvpool_cli.replay.number_index import NumberIndex, numbered_keys
from kvpool_cli.replay.simulated_node import SimulatedNode
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory, RedundancyCounts
from kvpool_sidecar.fetch.routes import exclude_owner, longest_run

_NANOSECONDS_PER_MS = 1_000_000


class SimulatedCluster:
    def __init__(
        self, workload: Workload, roles: list[Role], *, slots: int, policy: str, hand_over: bool = True
    ) -> None:
        self._keys = numbered_keys(workload.block_count)
        self._directory = Directory(POLICIES[policy], index_type=NumberIndex)
        self._slots, self._hand_over = slots, hand_over
        self._nodes = [SimulatedNode(self._directory, slots=slots) for _ in roles]
        self._by_member = {node.member: node for node in self._nodes}
        self._counts = [node.pool.counts for node in self._nodes]  # also of those that have left
        self._share = POLICIES[policy].decode_share((role, slots) for role in roles)
        self._unreported = dict.fromkeys(self._nodes)  # a set, in the order of the changes
        self._now = self._lookups = self._hits = self._missed = 0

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
            reader.pool.commit(reader.pool.reserve(prefix, fetched=True))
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
        fetched, evicted = sum(c.fetched for c in self._counts), sum(c.evicted.total() for c in self._counts)
        return Counters(self._hits, self._missed, fetched, evicted)

    def _join(self, node: int) -> None:
        new = SimulatedNode(self._directory, slots=self._slots)
        new.pool.slots.advance(self._now)
        self._nodes.insert(node, new)
        self._by_member[new.member] = new
        self._counts.append(new.pool.counts)
        self._unreported[new] = None

    def _serve(self, keys: Keys, *, to: SimulatedNode) -> int:
        """Return how many leading keys the peers supply."""
        owners = self._directory.owners(keys, asker=to.member)
        first = self._nodes[self._lookups % len(self._nodes)].member
        served = 0
        while served < len(keys) and (run := longest_run(owners[served:], first=first)):
            count = self._by_member[run.member].read(keys[served : served + run.length])
            served += count
            if count < run.length:  # evicted, and not reported yet
                exclude_owner(owners, run.member, among=slice(served, served + 1))
        return served
