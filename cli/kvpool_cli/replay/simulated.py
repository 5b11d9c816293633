"""The daemons' own pool and directory classes, joined by plain calls in place of sockets. No bytes move.

Eviction, the policy, the reports and the choice of a peer are the daemons' code. A load is simpler here than in a
sidecar: it takes one step, in which nothing fails and no deadline passes.
"""

from kvpool.protocol.keys import Indices, Keys
from kvpool.protocol.layout import SlotTable
from kvpool_cli.replay.driver import Counters
from kvpool_cli.replay.number_index import NumberIndex, numbered_keys
from kvpool_cli.replay.workload import Workload
from kvpool_common.api.roles import Role
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory, RedundancyCounts
from kvpool_sidecar.cache.block_pool import BlockPool
from kvpool_sidecar.cache.reports import ReportQueue
from kvpool_sidecar.fetch.routes import exclude_owner, longest_run


class SimulatedCluster:
    def __init__(self, workload: Workload, roles: list[Role], *, slots: int, policy: str) -> None:
        self._keys = numbered_keys(workload.block_count)
        self._directory = Directory(POLICIES[policy], index_type=NumberIndex)
        self._pools = {
            self._directory.join(): BlockPool(
                SlotTable.in_memory(slots), policy=POLICIES[policy], index_type=NumberIndex
            )
            for _ in roles
        }
        self._share = POLICIES[policy].decode_share((role, slots) for role in roles)
        self._unreported = dict.fromkeys(self._pools)  # a set, in the order of the changes
        self._lookups = self._hits = self._missed = 0
        self._reports = {node: ReportQueue(pool) for node, pool in self._pools.items()}

    def load(self, node: int, blocks: Indices) -> None:
        pool, keys = self._pools[node], self._keys.take(blocks, 0)
        absent = (~pool.has(keys)).nonzero()[0]
        served = self._serve(keys.take(absent, 0), to=node) if len(absent) else 0
        prefix = keys[: absent[served]] if served < len(absent) else keys
        if served:
            hits = pool.commit(pool.reserve(prefix, fetched=True))
            self._unreported[node] = None
        else:
            hits = len(prefix) and _read(pool, prefix)
        self._lookups += 1
        self._hits += hits
        self._missed += len(keys) - hits

    def save(self, node: int, blocks: Indices) -> Indices:
        pool = self._pools[node]
        write = pool.reserve(self._keys.take(blocks, 0))
        pool.commit(write)
        self._unreported[node] = None
        return blocks.take(write.new)

    def demote(self, node: int, blocks: Indices) -> None:
        self._pools[node].finished_sending(self._keys.take(blocks, 0))

    def decode_share(self, node: int) -> float | None:
        return self._share

    def settle(self) -> None:
        if not self._unreported:
            return
        for node in self._unreported:
            reports = self._reports[node]
            reports.follow(self._pools[node].take_changes())
            while reports.pending:
                report = reports.take()
                reports.apply_owner_counts(report, self._directory.apply(node, report))
        self._unreported.clear()
        for node, reports in self._reports.items():
            for hint in self._directory.take_hints(node):
                reports.apply_hint(hint)

    def redundancy(self) -> RedundancyCounts:
        return self._directory.redundancy()

    def counters(self) -> Counters:
        counts = [pool.counts for pool in self._pools.values()]
        return Counters(
            self._hits, self._missed, sum(c.fetched for c in counts), sum(c.evicted.total() for c in counts)
        )

    def _serve(self, keys: Keys, *, to: int) -> int:
        """Return how many leading keys the peers supply."""
        owners = self._directory.owners(keys, asker=to)
        served = 0
        while served < len(keys) and (run := longest_run(owners[served:], first=self._lookups % len(self._pools))):
            count = _read(self._pools[run.member], keys[served : served + run.length])
            served += count
            if count < run.length:  # evicted, and not reported yet
                exclude_owner(owners, run.member, among=slice(served, served + 1))
        return served


def _read(pool: BlockPool, keys: Keys) -> int:
    slots = pool.pin(keys)
    pool.unpin(slots)
    return len(slots)
