"""A sidecar whose disk is to be harmed, with a client of its own and one at a healthy peer, beside the usual load.

The two clients check every byte, and time every call.
"""

import secrets
import shutil
import time
from contextlib import contextmanager

import numpy as np

from harness.support import eventually
from kvpool.client import Client
from kvpool.protocol.keys import KeyMaker
from kvpool_common.api.hand_over import EXIT_SECONDS
from kvpool_sidecar.disk.format import disk_size_for
from tests.chaos.audit import wait_for_no_leak
from tests.chaos.board import BLOCK_BYTES, DEADLINE_SECONDS, FINGERPRINT, content
from tests.chaos.load import CLIENTS_PER_SIDECAR
from tests.chaos.rig import DISK_ROWS, SLOTS, WRITE_RATE

HAND_OVER_SECONDS = 3
LENGTH = 16

_CAUSES = ("stuck", "not writable", "full", "too slow", "cut short", "damaged")
_KEYS = KeyMaker(FINGERPRINT, BLOCK_BYTES)


class Probe(Client):
    def __init__(self, sidecar):
        super().__init__(sidecar.socket, fingerprint=FINGERPRINT, block_bytes=BLOCK_BYTES)
        self.longest = 0.0

    def save_new(self):
        chain = [secrets.token_bytes(16) for _ in range(LENGTH)]
        assert self.timed(self.save, chain, content(_KEYS.derive_each(chain))) == LENGTH, "a save was dropped"
        return chain

    def loaded(self, chain):
        out = np.zeros((LENGTH, BLOCK_BYTES), np.uint8)
        count = self.timed(self.load, chain, out)
        assert np.array_equal(out[:count], content(_KEYS.derive_each(chain[:count]))), "a load has wrong bytes"
        return count

    def reset(self):
        self.timed(self._session.reset)

    def wait_for_the_disk(self):
        eventually(self._session.sync_directory, 60)

    def timed(self, call, *arguments):
        began = time.monotonic()
        answer = call(*arguments)
        self.longest = max(self.longest, seconds := time.monotonic() - began)
        assert seconds <= DEADLINE_SECONDS, f"{call.__name__} took {seconds:.1f} s"
        return answer


class Patient:
    def __init__(self, rig, node, volume, peer):
        self.sidecar, self.volume, self._rig, self._node, self._peer = node.daemon, volume, rig, node, peer.daemon
        first = rig.sidecars.index(node) * CLIENTS_PER_SIDECAR
        self._clients = slice(first, first + CLIENTS_PER_SIDECAR)
        self.local = self.remote = None
        self.wait_for_adoptions = None  # of the other patients. Call it before a reset.
        self.longest_call = 0.0  # of the clients that are closed

    @property
    def status(self):
        return self.sidecar.get("/v1/status")

    def start(self, *, rows=DISK_ROWS, rate=WRITE_RATE):
        """As a new pod, whose memory is empty."""
        shutil.rmtree(self.sidecar.pool_dir, ignore_errors=True)
        self._node.use_disk(self.volume.path, size=disk_size_for(rows, BLOCK_BYTES), rate=rate)
        self._node.start()
        self.volume.admit(self.sidecar.pid)
        eventually(lambda: self.sidecar.is_ready() and self._peer.is_ready(), 120)
        self.close()
        self.local, self.remote = Probe(self.sidecar), Probe(self._peer)
        eventually(lambda: self.status["disk"]["capacityBlocks"])
        self.local.wait_for_the_disk()

    def stop(self):
        """Return how long it took."""
        began = time.monotonic()
        self.sidecar.terminate()
        eventually(lambda: not self.sidecar.running, HAND_OVER_SECONDS + EXIT_SECONDS)
        assert self.sidecar.stop() == 0
        return time.monotonic() - began

    def close(self):
        for probe in filter(None, (self.local, self.remote)):
            self.longest_call = max(self.longest_call, probe.longest)
            probe.close()

    def save(self, count):
        """No faster than the disk writes."""
        chains = []
        for _ in range(count):
            chains.append(self.local.save_new())
            self.local.wait_for_the_disk()
        return chains

    def load(self, chains):
        """Return how many blocks come: every second chain at the peer, and no faster than the disk's writer looks."""
        loaded = 0
        for number, chain in enumerate(chains):
            loaded += (self.local, self.remote)[number % 2].loaded(chain)
            self.local.wait_for_the_disk()
        return loaded

    def stock(self, count=8):
        """Return new chains that have left memory for the disk. A burst of the load could overtake its writer."""

        def save_with_no_loss():
            unwritten = self.status["stats"]["diskUnwritten"]
            chains = self.save(count + SLOTS // LENGTH)[:count]
            return self.status["stats"]["diskUnwritten"] == unwritten and chains

        with self.load_at_rest():
            return eventually(save_with_no_loss, 60)

    def check_hits(self, chains):
        """Each must load in full: every second one at the peer."""
        for number, chain in enumerate(chains):
            probe = (self.local, self.remote)[number % 2]
            eventually(lambda probe=probe, chain=chain: probe.loaded(chain) == LENGTH, 20)

    def work(self, chains):
        """Save, hit in memory, and ask here and at the peer for the first two chains, which then go last."""
        assert self.local.loaded(self.local.save_new()) == LENGTH, "a hit in memory failed"
        for probe in (self.local, self.remote):
            probe.loaded(chains[0])
            chains.append(chains.pop(0))

    def reset(self):
        """As an engine does, and then through the admin API."""
        self.local.reset()
        bearer = {"Authorization": f"Bearer {self._rig.token_file.read_text()}"}
        assert self.local.timed(self.sidecar.request, "POST", "/v1/reset", bearer)[0] == 200

    def causes(self):
        """Return those that its own status names, and those that the metaserver names for it."""
        members = [each for each in self._rig.metaserver.daemon.get("/v1/members") if each["name"] == self.sidecar.name]
        return [_causes_in(status) for status in (self.status, *members[:1])]

    def wait_until_named(self, cause, *, meanwhile=lambda: None, beside=()):
        def is_named():
            meanwhile()
            named = self.causes()
            assert set().union(*named) <= {cause, *beside}, f"the status names {named}, not {cause}"
            return len(named) == 2 and all(cause in each for each in named)

        eventually(is_named, 40)

    def wait_until_unnamed(self, cause):
        eventually(lambda: not any(cause in each for each in self.causes()), 45)

    def check_healthy(self):
        assert not any(named := self.causes()), f"the status of a healthy disk names {named}"

    @contextmanager
    def load_at_rest(self):
        """This sidecar's usual clients begin no further call."""
        rest = self._rig.board["rest"][self._clients]
        before, rest[:] = rest.copy(), 1
        yield
        rest[:] = before

    def check_no_lease(self):
        with self.load_at_rest():
            wait_for_no_leak([self.sidecar])


def _causes_in(status):
    """A sentence that names none of the known causes stands for itself."""
    sentences = status["notices"].get("disk", "").split("The disk at ")[1:]
    return {next((cause for cause in _CAUSES if cause in sentence), sentence) for sentence in sentences}
