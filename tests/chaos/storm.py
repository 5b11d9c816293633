"""Inflict faults one after another, while earlier ones last, and audit the pool after each hundred."""

import heapq
import itertools
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import closing

from kvpool_cli.local.fleet import Fleet
from kvpool_common.policy import POLICIES
from tests.chaos.audit import audit
from tests.chaos.faults import kinds_for, start_in_any_order
from tests.chaos.network import Network
from tests.chaos.rig import Rig

_AUDIT_EVERY = 100
_MEAN_GAP_SECONDS = 0.3
_LONGEST_DROUGHT_SECONDS = 120
_COMPLAINTS = {"wrong": "loads had wrong bytes", "late": "calls were past their deadline", "raised": "calls raised"}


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
        with (self._rig.folder / "faults.log").open("a") as log:
            print(time.strftime("%T"), kind.name, victim, file=log)
        self._wait(gap)
        self._wait_for_a_hit()

    def _wait_for_a_hit(self):
        """Faults that only exclude_owner a pool that is down prove nothing."""
        before, since = self._rig.total("loaded_foreign"), time.monotonic()
        while self._rig.total("loaded_foreign") == before:
            assert time.monotonic() - since < _LONGEST_DROUGHT_SECONDS, "no client gets another node's blocks any more"
            self._wait(0.02)

    def _calm(self):
        while self._lasting:
            self._wait(0.1)
        audit(self._rig)
        self._check()
        for node in self._rig.nodes:
            assert "Traceback" not in node.daemon.log(), f"the daemon at {node.daemon.listen} raised an exception"
        print(f"  after {self.inflicted.total()} faults: all share, nothing leaked, the directory agrees", flush=True)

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
        self._check()

    def _check(self):
        for counter, complaint in _COMPLAINTS.items():
            assert not self._rig.total(counter), f"{self._rig.total(counter)} {complaint}"


def run_storm(*, seed, faults, sidecars):
    try:
        network = Network()
    except PermissionError:
        network = None
    policy, started = random.Random(seed).choice(list(POLICIES)), time.monotonic()
    where = "in network namespaces" if network else "on loopback (cuts and loss need root)"
    print(f"Seed {seed}: {faults} faults on {sidecars} sidecars under {policy}, {where}", flush=True)
    with Fleet() as fleet, closing(Rig(fleet, network, sidecars=sidecars, policy=policy, seed=seed)) as rig:
        storm = Storm(rig, seed)
        try:
            storm.run(faults)
        except BaseException:
            print(f"The logs are in {_keep_logs(fleet.folder)}")
            raise
        for name, count in sorted(storm.inflicted.items()):
            print(f"  {count:5} {name}")
        print(
            f"{faults} faults in {time.monotonic() - started:.0f} s. {rig.total('calls')} calls loaded "
            f"{rig.total('loaded')} blocks, {rig.total('loaded_foreign')} of them fetched from another node.\n"
            f"Loads with wrong bytes: {rig.total('wrong')}. Calls past their deadline: {rig.total('late')}; "
            f"the longest wait was {rig.board['longest_ms'].max() / 1000:.1f} s."
        )


def _keep_logs(folder):
    kept = tempfile.mkdtemp(prefix="kvpool-chaos-")
    for log in folder.rglob("*log"):
        shutil.copy(log, os.path.join(kept, "-".join(log.relative_to(folder).parts)))
    return kept
