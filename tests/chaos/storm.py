"""Inflict faults one after another, while earlier ones last, and audit the pool after each hundred."""

import heapq
import itertools
import random
import time
from collections import Counter

from harness.support import eventually
from kvpool_common.policy import POLICIES
from tests.chaos.audit import audit
from tests.chaos.faults import kinds_for, start_in_any_order
from tests.chaos.rig import running_rig

_AUDIT_EVERY = 100
_MEAN_GAP_SECONDS = 0.3
_LONGEST_DROUGHT_SECONDS = 120


class Storm:
    def __init__(self, rig, seed):
        self._rig, self._random, self._kinds = rig, random.Random(seed), kinds_for(rig)
        self._lasting, self._order = [], itertools.count()
        self.inflicted = Counter()

    def run(self, faults):
        self._advance(start_in_any_order(self._rig, self._random))
        self._calm()
        # Each kind comes once before chance takes over, so that a short run has them all.
        kinds = self._random.sample(self._kinds, len(self._kinds))
        while self.inflicted.total() < faults:
            kind = kinds.pop() if kinds else self._random.choices(self._kinds, [k.weight for k in self._kinds])[0]
            self._inflict(kind, random.Random(self._random.random()))
            if self.inflicted.total() % _AUDIT_EVERY == 0 or self.inflicted.total() == faults:
                self._calm()

    def _inflict(self, kind, own_random):
        gap = own_random.expovariate(1 / _MEAN_GAP_SECONDS)
        while not self._advance(
            kind.inflict(kind.victims[victim := own_random.randrange(len(kind.victims))], own_random)
        ):
            self._wait(0.1)
        self.inflicted[kind.name] += 1
        self._rig.note(f"{kind.name} {victim}")
        self._wait(gap)
        self._wait_for_a_hit()

    def _wait_for_a_hit(self):
        """Faults that only strike a pool that is down prove nothing."""
        before, since = self._rig.total("loaded_foreign"), time.monotonic()
        while self._rig.total("loaded_foreign") == before:
            assert time.monotonic() - since < _LONGEST_DROUGHT_SECONDS, "no client gets another node's blocks any more"
            self._wait(0.02)

    def _calm(self):
        while self._lasting:
            self._wait(0.1)
        if self.inflicted:
            eventually(self._has_disk_hits, _LONGEST_DROUGHT_SECONDS)
        audit(self._rig)
        print(f"  after {self.inflicted.total()} faults: all share, nothing leaked, the directory agrees", flush=True)

    def _has_disk_hits(self):
        return any(node.daemon.get("/v1/stats")["diskHits"] for node in self._rig.sidecars)

    def _advance(self, fault):
        """Return whether the fault has more to do."""
        if (seconds := next(fault, None)) is not None:
            heapq.heappush(self._lasting, (time.monotonic() + seconds, next(self._order), fault))
        return seconds is not None

    def _wait(self, seconds):
        end = time.monotonic() + seconds
        while self._lasting and self._lasting[0][0] < end:
            due, _, fault = heapq.heappop(self._lasting)
            time.sleep(max(0, due - time.monotonic()))
            self._advance(fault)
        time.sleep(max(0, end - time.monotonic()))
        self._rig.check_the_load()


def run_storm(*, seed, faults, sidecars):
    policy, started = random.Random(seed).choice(list(POLICIES)), time.monotonic()
    with running_rig(f"{faults} faults", sidecars=sidecars, policy=policy, seed=seed) as rig:
        storm = Storm(rig, seed)
        storm.run(faults)
        for name, count in sorted(storm.inflicted.items()):
            print(f"  {count:5} {name}")
        print(f"{faults} faults in {time.monotonic() - started:.0f} s. {rig.describe_the_load()}")
