"""An engine's scheduler and its sidecar in memory, for the tests of `kvpool.engine.scheduler`.

Blocks have four tokens, and tests name one by its cache group and the token at which it ends.
"""

import hashlib
import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np

from kvpool.engine.scheduler.manager import PoolManager
from kvpool.engine.scheduler.prefill_decode import PrefillDecodeSide
from kvpool.engine.scheduler.saves import SaveQueue
from kvpool.engine.scheduler.view import CacheGroup, CacheView, block_key
from kvpool.protocol.keys import KeyMaker
from kvpool.protocol.messages import Identity, PoolInfo
from kvpool.session.mapping import Grant
from kvpool.session.session import Located

IDENTITY = Identity("fingerprint", 64, origin="this model")
ATTENTION = CacheGroup(0, 4)
WINDOW = CacheGroup(1, 4, blocks_to_load=lambda end: 2, is_sliding_window=True)
STATE = CacheGroup(1, 4, blocks_to_load=lambda end: 1, is_recurrent=True)
DENSE = CacheView((ATTENTION,), hash_tokens=4)
WINDOWED = CacheView((ATTENTION, WINDOW), hash_tokens=4)
HYBRID = CacheView((ATTENTION, STATE), hash_tokens=4)

_MAKER = KeyMaker(IDENTITY.fingerprint, IDENTITY.block_bytes)


def pool_keys(block_keys):
    return _each(_MAKER.derive_each(block_keys))


def _each(keys):
    return [key.tobytes() for key in keys]


class FakeClock:
    now = 0.0

    def __call__(self):
        return self.now


class FakeRequest:
    """A `RequestView`. Requests with the same `text` have the same hashes."""

    load_failed = False
    partial_tail_end = None

    def __init__(self, tokens, cache=DENSE, *, request_id="request", text="text"):
        self.request_id, self.cache, self._text = request_id, cache, text
        self.num_tokens = self.num_prompt_tokens = tokens
        self.num_settled_tokens = 0
        self._keyed_tokens = 0
        self._positions = {}
        self.position = self._positions.__getitem__

    @property
    def block_hashes(self):
        step, hashed = self.cache.hash_tokens, self.num_tokens - self.cache.hash_lookahead_tokens
        return [self._hash(end) for end in range(step, hashed + 1, step)]

    def update_keys(self):
        self._keyed_tokens = self.num_tokens

    def keys(self, group, first, end=None):
        size = self.cache.groups[group].block_tokens
        return self.keys_at(group, *range(size, self._keyed_tokens + 1, size)[first:end])

    def partial_tail_key(self, group, end):
        return self.keys_at(group, end)[0]

    def keys_at(self, group, *ends):
        keys = [block_key(self._hash(end), group) for end in ends]
        self._positions.update(zip(keys, ends, strict=True))
        return keys

    def _hash(self, end):
        return hashlib.sha256(f"{self._text} {end}".encode()).digest()


class FakeCall:
    """A `Pending` that ends as soon as the session's peers answer."""

    def __init__(self, session, result):
        self._session, self.result = session, result

    @property
    def progress(self):
        return self._session.progress

    def done(self):
        return self._session.peers_answer

    def cancel(self):
        self._session.counts["cancelled"] += 1


class FakeSession:
    def __init__(self, clock):
        self.attachment = SimpleNamespace(connection=True)
        self.pool_info = PoolInfo()
        self.slots = {}  # of the blocks in the local pool
        self.at_peers, self.peers_answer = set(), True
        self.seconds_per_block, self.progress, self.peers_are_slow, self.capacity = 0.0, None, False, 1000
        self.on_disk = set()  # those of `at_peers` that the pod's own disk has
        self.seconds_of = {}  # the keys whose sources differ from the rest
        self.is_full, self.loses_commits, self.seconds_per_call = False, False, 0.0
        self.leases = {}  # the keys of each that is open
        self.counts = Counter()
        self.reserves = []  # the checkpoint of each, and whether the engine will try it again
        self.fetched, self.pinned, self.demoted, self.dropped, self.ended_claims = [], [], [], [], []
        self._clock, self._numbers = clock, itertools.count(1)

    def store(self, keys):
        for key in keys:
            self.slots.setdefault(key, next(self._numbers))

    def lookup(self, keys):
        self._clock.now += self.seconds_per_call
        return np.array([key in self.slots for key in _each(keys)])

    def locate(self, keys):
        self.counts["locates"] += 1

        def answer():
            here, there = (np.array([key in place for key in _each(keys)]) for place in (self.slots, self.at_peers))
            seconds = [self.seconds_of.get(key, self.seconds_per_block) for key in _each(keys)]
            on_disk = np.array([key in self.on_disk for key in _each(keys)])
            return Located(here | there, (there & ~here) * np.array(seconds), on_disk)

        return FakeCall(self, answer)

    def probe(self, keys):
        self.counts["probes"] += 1

    def note_peers_slow(self, slow):
        self.peers_are_slow = slow

    def contents(self):
        return SimpleNamespace(slots=self.capacity)

    def fetch(self, keys):
        def arrive():
            self.store(key for key in _each(keys) if key in self.at_peers)
            return self.lease_for_read(keys)

        self.fetched += _each(keys)
        return FakeCall(self, arrive)

    def lease_for_read(self, keys):
        self.pinned = list(itertools.takewhile(self.slots.__contains__, _each(keys)))
        return self._grant(self.pinned, [self.slots[key] for key in self.pinned], new=[])

    def release(self, grant, *, hit, seconds=0.0, tokens=0):
        self.counts.update(load_seconds=seconds, tokens=tokens)
        del self.leases[grant.lease]
        self.counts["hits"] += grant.count if hit else 0

    def reserve(self, keys, checkpoint=None, *, retried=False):
        self._clock.now += self.seconds_per_call
        self.reserves.append((checkpoint, retried))
        if self.is_full:
            return None
        new = [at for at, key in enumerate(_each(keys)) if key not in self.slots]
        return self._grant(_each(keys), [next(self._numbers) for _ in new], new)

    def commit_soon(self, grant):
        self.store(self.leases.pop(grant.lease))

    def start_commit(self, grant):
        if self.loses_commits:
            self.abort(grant)
            return FakeCall(self, lambda: 0)
        self.commit_soon(grant)
        return FakeCall(self, lambda: grant.count)

    def abort(self, grant):
        del self.leases[grant.lease]

    def demote(self, keys):
        self.demoted += _each(keys)

    def note_dropped(self, keys):
        self.dropped += _each(keys)

    def end_claims(self, request):
        self.ended_claims.append(request)

    def add_stats(self, asked=None, **counts):
        self.counts.update(counts)

    def reset(self):
        self.slots.clear()

    def retire(self):
        pass

    def _grant(self, keys, slots, new):
        lease = next(self._numbers)
        self.leases[lease] = keys
        return Grant(lease, 1, len(keys), np.array(slots, np.intp), np.zeros(len(slots)), np.array(new, np.intp))


class FakeScheduler:
    """Has the real manager and saves, on an engine of two ranks."""

    def __init__(self, *, opened=True):
        self.clock = FakeClock()
        self.session = FakeSession(self.clock)
        self.saves = SaveQueue(ranks=2, next_job=itertools.count().__next__, clock=self.clock)
        self.manager = PoolManager(self.saves, self.clock)
        if opened:
            self.manager.open(self.session, IDENTITY)

    def track(self, view, transfer_params=None, save_limit=None, lora=None):
        return self.manager.track(view, PrefillDecodeSide(transfer_params), save_limit, lora)

    def step(self, *offers, handed_out=(), idle=False):
        return self.saves.step(set(handed_out), offers, idle=idle)

    def report(self, copies, *, ranks=2, failed=False):
        jobs = [copy.job for copy in copies]
        self.saves.take_reports(dict.fromkeys(jobs, ranks), jobs if failed else ())

    def save(self, *offers):
        """Copy and commit these, and whatever waits."""
        self.report(self.step(*offers)[0])
        self.step()


def offer(request, *ends, group=0):
    """The block that ends at a token lies in the device block of that number."""
    return request.make_save(dict(zip(request.view.keys_at(group, *ends), ends, strict=True)))
