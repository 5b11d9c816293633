"""Have a sidecar leave under load, harm one party in the middle of its hand-over, and audit the pool each time.

The leaver first saves blocks that no client knows, so they can move only by the hand-over. It is in the middle if some
of them have arrived and another piece is being read. A fault counts only if that still holds once it has struck.
"""

import random
import secrets
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np
import psutil

import kvpool
from harness.pool_file import pool_file
from harness.support import eventually
from kvpool.protocol.keys import KeyMaker
from kvpool_common.api.hand_over import EXIT_SECONDS
from kvpool_sidecar.cache.slots import RETAINED, WRITING
from tests.chaos.audit import audit
from tests.chaos.board import BLOCK_BYTES, FINGERPRINT, content
from tests.chaos.faults import AGENT, DAEMON, process_of
from tests.chaos.rig import running_rig

_SECONDS = 4  # for a hand-over; unharmed, one takes about a second
_MARKED_BLOCKS = 96  # three pieces or more
_TRIES = 5


class Case(NamedTuple):
    harm: str
    party: str
    part: int | None = None  # None is the whole of it

    def __str__(self):
        return f"{self.harm} {self.party}" + {None: "", DAEMON: "'s daemon", AGENT: "'s agent"}[self.part]


# A short run has only the first few, so those cover each party and each harm.
CASES = [
    Case("kill", "giver", DAEMON),
    Case("freeze", "taker", AGENT),
    Case("kill", "metaserver"),
    Case("stop at the same time", "another sidecar"),
    Case("kill", "taker", DAEMON),
    Case("freeze", "metaserver"),
    Case("freeze", "giver", DAEMON),
    Case("kill", "giver", AGENT),
    Case("freeze", "taker", DAEMON),
    Case("stop", "taker"),
    Case("kill", "taker", AGENT),
    Case("freeze", "giver", AGENT),
    Case("kill", "giver"),
    Case("kill", "taker"),
]


class Departure:
    """One try at a case."""

    def __init__(self, rig, case, random):
        self._rig, self._case, self._random = rig, case, random
        self._giver, self._other = random.sample(rig.sidecars, 2)
        self._tables = {node: pool_file(node.daemon)[0] for node in rig.sidecars}
        self._threads, self._leavers = ThreadPoolExecutor(len(rig.sidecars)), {}
        self.slowest = 0.0  # of the leavers that are bound to end in time

    def run(self):
        """Return whether the fault struck in the middle."""
        self._marked = _save_marked_blocks(self._giver.daemon)
        if self._case.party == "another sidecar":
            _save_marked_blocks(self._other.daemon)
            self._leave(self._other)
        daemon = process_of(self._giver, DAEMON)
        self._leave(self._giver)
        with self._threads, ExitStack() as harm:
            struck = False
            taker = self._wait_for_the_middle()
            victim = taker and self._victim(taker)
            # The giver stands still for this instant, or on loopback it would have finished before any fault.
            if victim and _suspend(daemon):
                harm.enter_context(self._harmed(*victim))
                struck = self._marked_blocks_being_read() > 0
                if self._case != Case("freeze", "giver", DAEMON):
                    with suppress(psutil.NoSuchProcess):
                        daemon.resume()
                self._wait_for_leavers(self._random.choice([self._random.uniform(0.1, _SECONDS), 60]))
        self._rig.rest()  # at once, or the load would soon evict whatever is wrong
        for node, leaving in self._leavers.items():
            self._check_its_end(node, leaving.result())
        self._replace_those_gone()
        return struck

    def _leave(self, node):
        """As Kubernetes does it, with the file first, or by the signal alone."""
        began, until_signal = time.monotonic(), self._random.choice([0, self._random.uniform(0, _SECONDS / 2)])
        if until_signal:
            node.leave_file.touch()

        def stop():
            time.sleep(until_signal)
            status = node.daemon.stop()
            return status, time.monotonic() - began

        self._leavers[node] = self._threads.submit(stop)

    def _wait_for_the_middle(self):
        """Return the sidecar that is reading a piece, which has more slots open than any load would."""
        others = [node for node in self._rig.sidecars if node is not self._giver]
        while not self._leavers[self._giver].done():
            writing = {node: np.count_nonzero(self._tables[node].states == WRITING) for node in others}
            taker = max(writing, key=writing.get)
            has_begun = any(self._marked_slots(node).any() for node in others)
            if has_begun and 0 < self._marked_blocks_being_read() <= writing[taker]:
                return taker
            time.sleep(0.001)
        return None

    def _marked_slots(self, node):
        table = self._tables[node]
        return (table.states >= RETAINED) & np.isin(table.keys[:, 0], self._marked[:, 0])

    def _marked_blocks_being_read(self):
        return np.count_nonzero(self._marked_slots(self._giver) & (self._tables[self._giver].stamps == 0))

    def _victim(self, taker):
        """Return its node and its process, or None if that has ended."""
        node = {"taker": taker, "metaserver": self._rig.metaserver}.get(self._case.party, self._giver)
        process = process_of(node, self._case.part or 0)
        return process and (node, process)

    @contextmanager
    def _harmed(self, node, process):
        harm, party, _ = self._case
        if harm == "freeze":
            _suspend(process)
        elif harm == "kill":
            with suppress(psutil.NoSuchProcess):
                process.kill()
        elif harm == "stop" and node not in self._leavers:
            self._leave(node)
        yield
        if harm == "freeze":
            with suppress(psutil.NoSuchProcess):  # its parent has replaced it
                process.resume()
        elif party == "metaserver":
            node.kill()
            node.start()

    def _wait_for_leavers(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not all(leaving.done() for leaving in self._leavers.values()):
            time.sleep(0.02)

    def _check_its_end(self, node, end):
        status, seconds = end
        if node is not self._giver or self._case not in (Case("kill", "giver"), Case("freeze", "giver", DAEMON)):
            assert status == 0, f"the leaver at {node.daemon.listen} ended with status {status}"
            assert seconds <= _SECONDS + EXIT_SECONDS, f"the leaver at {node.daemon.listen} took {seconds:.1f} s"
            self.slowest = max(self.slowest, seconds)

    def _replace_those_gone(self):
        """A leaver's successor is empty, so that it cannot make up for a block that has lost its keeper."""
        for node in self._rig.sidecars:
            if node in self._leavers:
                shutil.rmtree(node.daemon.pool_dir)
            if not node.daemon.running:
                node.start()

    def surviving(self):
        """How many of the marked blocks some pod has now. The audit has compared their bytes."""
        tables = [pool_file(node.daemon)[0] for node in self._rig.sidecars]
        held = np.concatenate([table.keys[table.states >= RETAINED, 0] for table in tables])
        return np.count_nonzero(np.isin(self._marked[:, 0], held))


def _suspend(process):
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        return True
    return False


def _save_marked_blocks(sidecar):
    hashes = [secrets.token_bytes(16) for _ in range(_MARKED_BLOCKS)]
    keys = KeyMaker(FINGERPRINT, BLOCK_BYTES).derive_each(hashes)
    with kvpool.connect(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=BLOCK_BYTES) as pool:
        eventually(lambda: pool.save(hashes, content(keys)) == len(hashes))
    return keys


def run_hand_overs(*, seed, count, sidecars):
    started, chance = time.monotonic(), random.Random(seed)
    flags = ("--hand-over-seconds", str(_SECONDS))
    with running_rig(f"{count} hand-overs", sidecars=sidecars, policy="keeper", seed=seed, flags=flags) as rig:
        for part in (*rig.nodes, *rig.clients):
            part.start()
        audit(rig)
        tried, slowest = Counter(), 0.0
        for number in range(count):
            case = CASES[number % len(CASES)]
            for _ in range(_TRIES):
                _let_the_load_run(rig)
                departure = Departure(rig, case, random.Random(chance.random()))
                rig.note(f"{case} in a hand-over")
                struck = departure.run()
                audit(rig)
                tried[struck] += 1
                slowest = max(slowest, departure.slowest)
                if struck:
                    break
            assert struck, f"in {_TRIES} tries, '{case}' never came in the middle of a hand-over"
            print(f"  {case}: {departure.surviving()} of {_MARKED_BLOCKS} marked blocks are left", flush=True)
        print(
            f"{tried[True]} faults in the middle of a hand-over, of {tried.total()} tried, in "
            f"{time.monotonic() - started:.0f} s. The slowest leaver took {slowest:.1f} s of its "
            f"{_SECONDS + EXIT_SECONDS}, and each block had one keeper afterwards.\n{rig.describe_the_load()}"
        )


def _let_the_load_run(rig):
    before = rig.total("loaded_foreign")
    eventually(lambda: rig.total("loaded_foreign") > before)
