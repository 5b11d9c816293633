"""The three policies once more, block by block and with instant messages, to hold the simulator against."""

from collections import OrderedDict

from kvpool_cli.replay.driver import Counters
from kvpool_metaserver.directory.directory import RedundancyCounts


class Node:
    def __init__(self):
        self.retained, self.spare = OrderedDict(), OrderedDict()

    def __contains__(self, block):
        return block in self.retained or block in self.spare

    def __len__(self):
        return len(self.retained) + len(self.spare)

    def refresh(self, chain):
        for block in reversed(chain):
            (self.retained if block in self.retained else self.spare).move_to_end(block)

    def move(self, blocks, *, spare):
        source, target = (self.retained, self.spare) if spare else (self.spare, self.retained)
        for block in [block for block in source if block in blocks]:
            target[block] = source.pop(block)


class ReferenceCluster:
    def __init__(self, topology, *, slots, policy):
        self.nodes = [Node() for _ in range(topology.nodes)]
        self.slots, self.policy = slots, policy
        self.share = topology.decode / topology.nodes if policy == "keeper" else None
        self.lookups = self.hits = self.missed = self.fetched = self.evicted = 0

    def advance(self, now_ms):
        pass

    def load(self, node, blocks):
        here, chain = self.nodes[node], blocks.tolist()
        absent = [block for block in chain if block not in here]
        first = self.lookups % len(self.nodes)
        while absent and self.owners(absent[0]):
            peer = max(self.nodes[first:] + self.nodes[:first], key=lambda peer: run_length(peer, absent))
            length = run_length(peer, absent)
            peer.refresh(absent[:length])
            absent = absent[length:]
        prefix = chain[: chain.index(absent[0])] if absent else chain
        self.fetched += len(self.admit(here, prefix, spare=self.policy != "lru"))
        self.lookups += 1
        self.hits += len(prefix)
        self.missed += len(chain) - len(prefix)

    def save(self, node, blocks):
        here, chain = self.nodes[node], blocks.tolist()
        new = self.admit(here, chain, spare=False)
        if self.policy == "two-class":
            here.move({block for block in new if len(self.owners(block)) >= 3}, spare=True)
        if self.policy == "keeper":
            for other in self.nodes:
                other.move(set(chain), spare=other is not here)
            here.refresh(chain)
        return new

    def admit(self, here, chain, *, spare):
        new = [block for block in chain if block not in here]
        while len(here) + len(new) > self.slots:
            victim = next(block for block in (*here.spare, *here.retained) if block not in chain)
            was_kept = victim in here.retained
            del (here.retained if was_kept else here.spare)[victim]
            self.evicted += 1
            if self.policy == "keeper" and was_kept and (heirs := self.owners(victim)):
                heirs[0].move({victim}, spare=False)
        (here.spare if spare else here.retained).update(dict.fromkeys(new))
        here.refresh(chain)
        return new

    def demote(self, node, blocks):
        if self.policy == "two-class":
            self.nodes[node].move(set(blocks), spare=True)

    def owners(self, block):
        return [node for node in self.nodes if block in node]

    def decode_share(self, node):
        return self.share

    def settle(self):
        pass

    def redundancy(self):
        blocks = {block for node in self.nodes for block in (*node.retained, *node.spare)}
        return RedundancyCounts(len(blocks), sum(map(len, self.nodes)), {})

    def counters(self):
        return Counters(self.hits, self.missed, self.fetched, self.evicted)


def run_length(node, chain):
    return next((position for position, block in enumerate(chain) if block not in node), len(chain))
