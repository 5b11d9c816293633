"""The sizing curve, from a sidecar's log of calls to the sentence, against a plain LRU cache."""

import itertools
import random
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpool.protocol.keys import MAX_KEYS, KeyMaker
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_common.api.uses import CALL, MAX_LOGGED_KEYS, pack_uses
from kvpool_metaserver import sizer
from kvpool_metaserver.sizing import stack
from kvpool_metaserver.sizing.advice import DISK_FACTORS, FACTORS
from kvpool_sidecar.directory.use_log import UseLog
from tests.unit.metaserver.streams import Aborted, Stream, service_with

MAKER = KeyMaker("f", 16)


def keys_of(blocks):
    return MAKER.derive(np.array(blocks, "<u8").tobytes(), 8)


def chain(number, length):
    return range(number << 16, (number << 16) + length)


class Lru:
    def __init__(self, capacity):
        self.capacity, self.blocks, self.hits, self.asked = capacity, OrderedDict(), 0, 0

    def serve(self, blocks):
        found = sum(1 for _ in itertools.takewhile(self.blocks.__contains__, blocks))
        self.hits, self.asked = self.hits + found, self.asked + len(blocks)
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)
        return found


class Tiers:
    """A disk in LRU order, which gets each block as it enters the last quarter of memory, and keeps it on a hit."""

    def __init__(self, memory, disk):
        self.sizes, self.young, self.disk = (0.75 * memory, disk), OrderedDict(), OrderedDict()
        self.hits = self.asked = 0

    def serve(self, blocks):
        found = sum(1 for _ in itertools.takewhile(lambda block: block in self.young or block in self.disk, blocks))
        self.hits, self.asked = self.hits + found, self.asked + len(blocks)
        for block in reversed(blocks):
            self.young[block] = self.young.pop(block, None)
            if block in self.disk:
                self.disk.move_to_end(block)
        while len(self.young) > self.sizes[0]:
            block, _ = self.young.popitem(last=False)
            self.disk[block] = self.disk.pop(block, None)
        while len(self.disk) > self.sizes[1]:
            self.disk.popitem(last=False)
        return found


class Pod:
    """Its clock is `ahead` of the metaserver's."""

    def __init__(self, pool, port, capacity, *, fingerprint="f", ahead=0, **status):
        self.pool, self.ahead, self.log, self.cache = pool, ahead, UseLog(), Lru(capacity)
        self.status = {"address": f"pod:{port}", "fingerprint": fingerprint, "capacity_blocks": capacity} | status
        self.stream = Stream(pool.service, port, **self.status)
        self.level = self.stream.first.sampling_level

    def tell(self, *, written=0, notices=None, **disk):
        self.status["disk"] |= disk
        status = MemberStatus(name="pod", stats={"disk_written": written}, notices=notices or {}, **self.status)
        self.stream.ask(status=status.model_dump_json())

    def note(self, blocks, found=None):
        self.pool.now += 1e-6
        if self.log.note(keys_of(blocks), found=found, now=self.pool.now + self.ahead):
            self.report()

    def serve(self, blocks):
        self.note(blocks, self.cache.serve(blocks))
        self.note(blocks)

    def report(self):
        now = self.pool.now + self.ahead
        uses = self.log.take(self.level, now=now + 1)
        answer = self.stream.ask(uses=pack_uses(uses, now=now) if uses else None)
        self.level = answer.sampling_level if answer.HasField("sampling_level") else self.level


class Pool:
    def __init__(self, *capacities, policy="two-class"):
        self.now = 1000.0
        self.service = service_with(policy, clock=lambda: self.now)
        self.pods = [Pod(self, port, capacity) for port, capacity in enumerate(capacities, 1)]

    def sizing(self, *, after=1):
        self.now += after
        for pod in self.pods:
            pod.report()
        return self.service.sizer.sizing()

    def play(self, prompts, *, blocks_a_second=20_000):
        blocks = 0
        for pod, prompt in zip(itertools.cycle(self.pods), prompts):
            pod.serve(prompt)
            blocks += len(prompt)
            if blocks >= 20_000:
                self.sizing(after=blocks / blocks_a_second)
                blocks = 0
        return self.sizing()


def rates(sizing):
    return [*(point.hit_rate for point in sizing.points), sizing.ceiling]


def lru_rates(prompts, capacity):
    return rates_of([Lru(factor * capacity) for factor in (*FACTORS, np.inf)], prompts)


def rates_of(caches, prompts):
    for cache, prompt in itertools.product(caches, prompts):
        cache.serve(prompt)
    return [cache.hits / cache.asked for cache in caches]


def cycle(blocks, *, times, length=50, first=0):
    return [chain(first + number, length) for number in range(blocks // length)] * times


def chats(count, *, system=0, spread=300, length=12):
    """Each prompt is a shared system prompt, and a recent chat that has grown or a new one."""
    chance, lengths, prompts = random.Random(1), [], []
    for _ in range(count):
        number = len(lengths) - 1 - int(chance.expovariate(1 / spread))
        if number < 0 or chance.random() < 0.3:
            number = len(lengths)
            lengths.append(0)
        lengths[number] += chance.randint(1, length)
        prompts.append([*chain(0, system), *chain(number + 1, lengths[number])])
    return prompts


@given(st.lists(st.lists(st.tuples(st.integers(0, 20), st.booleans()), max_size=30), max_size=5))
def test_a_depth_is_the_number_of_blocks_used_since(batches):
    blocks, recent = stack.EMPTY, []
    for batch in batches:
        expected = {}
        for position, (block, moves) in enumerate(batch):
            if block in recent:
                expected[position] = recent.index(block)
            if moves:
                recent = [block, *(other for other in recent if other != block)]
        hashes, moves = keys_of([block for block, _ in batch])[:, 0], np.array([each for _, each in batch], bool)

        reuses, blocks = stack.use(blocks, hashes, moves=moves, call_starts=np.arange(len(batch)), level=0)

        assert dict(zip(reuses.positions.tolist(), reuses.depths.tolist(), strict=True)) == expected


def test_a_small_pools_curve_is_that_of_lru_caches_to_the_block():
    prompts = chats(1500, system=3, spread=100)

    assert rates(Pool(1000).play(prompts)) == pytest.approx(lru_rates(prompts, 1000), abs=0.0001)


@pytest.mark.parametrize(
    "prompts",
    [lambda: chats(2000, system=8, spread=300, length=160), lambda: cycle(80_000, times=4, length=500)],
    ids=["chats with a hot system prompt", "a cycle"],
)
def test_a_sampled_curve_is_within_a_point(prompts):
    prompts, pool = prompts(), Pool(66_000)

    sizing = pool.play(prompts)

    assert pool.pods[0].level == 2
    assert rates(sizing) == pytest.approx(lru_rates(prompts, 66_000), abs=0.01)


def test_memory_stays_bounded_and_the_curve_true_far_beyond_it(monkeypatch):
    monkeypatch.setattr(stack, "EXACT_DEPTH", 4096)
    hashes, blocks, weights = keys_of(range(1_000_000))[:, 0], stack.EMPTY, []
    for batch in np.split(np.tile(hashes, 2), 20):
        moves, starts = np.ones(len(batch), bool), np.arange(len(batch))
        reuses, blocks = stack.use(blocks, batch, moves=moves, call_starts=starts, level=0)
        weights.append(reuses.weights.sum())
        assert reuses.depths == pytest.approx(1_000_000, rel=0.05)

    assert (sum(weights[:10]), sum(weights[10:])) == (0, pytest.approx(1_000_000, rel=0.05))
    assert len(blocks.hashes) < 4096 * 6


@pytest.mark.parametrize(
    ("prompts", "sentence"),
    [
        ([], "No request has asked the pool for a block in the last five minutes."),
        (
            cycle(5000, times=1),
            "Neither more memory nor another policy would raise the hit rate of 0%, since the prompts do not repeat.",
        ),
        (cycle(1100, times=5), "Twice the memory would raise the hit rate from 0% to 80%."),
        (cycle(3000, times=5), "Four times the memory would raise the hit rate from 0% to 80%."),
        (cycle(9000, times=2), "It would take over eight times the memory to raise the hit rate from 0% towards 50%."),
        (cycle(1000, times=5), "Neither more memory nor another policy would raise the hit rate of 80%."),
        (
            cycle(500, times=5),
            "Neither more memory nor another policy would raise the hit rate of 80%, and half the memory would do.",
        ),
    ],
)
def test_the_summary_says_what_would_help(prompts, sentence):
    assert Pool(1000).play(prompts).summary == sentence


@pytest.mark.parametrize(
    ("policy", "blocks", "gains"), [("two-class", 1500, True), ("keeper", 1500, False), ("two-class", 900, False)]
)
def test_keeper_gains_where_second_copies_take_the_room_that_hits_need(policy, blocks, gains):
    pool = Pool(1000, 1000, policy=policy)
    for pod in pool.pods:
        pod.stream.save(1, 2, 3)
    for prompt in cycle(blocks, times=5):
        pool.pods[0].note(prompt, found=0)
        for pod in pool.pods:
            pod.note(prompt)

    sizing = pool.sizing()

    assert sizing.keeper_hit_rate == (0.8 if gains else None)
    assert sizing.summary == (
        "The policy keeper would raise the hit rate from 0% to about 80%."
        if gains
        else "The hit rate is 0% where this memory allows 80%: "
        "the pool has just grown, or pods are slow, lost or unevenly used."
    )


@pytest.mark.parametrize(
    ("blocks", "sentence"),
    [
        (900, "Neither more memory nor another policy would raise the hit rate of 80%."),
        (2200, "Twice the memory and the policy keeper would raise the hit rate from 0% to 80%."),
    ],
)
def test_the_advice_on_memory_allows_for_the_copies_that_the_policy_keeps(blocks, sentence):
    pool = Pool(1000, 1000)
    for pod in pool.pods:
        pod.stream.save(1, 2, 3)
    for prompt in cycle(blocks, times=5):
        pool.pods[0].serve(prompt)
        pool.pods[1].note(prompt)

    assert pool.sizing().summary == sentence


def test_requests_that_ask_together_for_an_evicted_prefix_all_miss():
    pool = Pool(1000)
    for prompt in cycle(1100, times=5):
        for _ in range(3):
            pool.pods[0].note(prompt, found=0)
        pool.pods[0].serve(prompt)

    assert rates(pool.sizing()) == [0, 0, 0.8, 0.8, 0.8, 0.8]


def test_once_the_pool_has_grown_the_curve_is_about_its_new_size():
    pool = Pool(1000)
    pool.play(cycle(1500, times=5))
    pool.sizing(after=10)

    pool.pods.append(Pod(pool, 2, 1000))

    assert rates(pool.sizing()) == [0, 0.8, 0.8, 0.8, 0.8, 0.8]


def test_a_new_metaserver_of_a_pool_with_blocks_waits_before_it_says_that_nothing_would_help():
    pool = Pool(1000)
    Stream(pool.service, 2, classes={"retained": {"blocks": 5}})

    early = pool.play(cycle(1100, times=1))
    pool.sizing(after=300)
    later = pool.play(cycle(1100, times=1, first=1000))

    assert early.summary == "The hit rate is 0%, and it is too early to say what more memory would do."
    assert later.summary.endswith("since the prompts do not repeat.")


def test_the_largest_call_counts():
    pool = Pool(1000)
    pool.pods[0].note(range(MAX_KEYS), found=0)

    assert pool.sizing().blocks == MAX_KEYS


def test_the_curve_follows_a_change_of_traffic_within_five_minutes():
    pool = Pool(1000)
    pool.play(cycle(200_000, times=1, length=500, first=1000))
    for _ in range(18):
        pool.sizing(after=15)
    mixed = pool.play(cycle(1100, times=5))

    for _ in range(3):
        later = pool.sizing(after=15)

    assert mixed.ceiling < 0.03
    assert (rates(later), later.blocks) == ([0, 0, 0.8, 0.8, 0.8, 0.8], 5500)


def test_calls_count_in_the_order_of_time_whatever_the_clocks_and_the_order_of_reports():
    pool = Pool()
    saver, loader = Pod(pool, 1, 100, ahead=-500), Pod(pool, 2, 100, ahead=86_400)
    pool.pods = [loader, saver]
    loader.note(chain(1, 10), found=0)
    saver.note(chain(1, 10))
    saver.note(chain(2, 30))
    loader.note(chain(2, 30), found=0)

    assert pool.sizing().ceiling == 0.75


def test_a_report_that_is_held_up_does_not_put_a_requests_save_before_its_lookup():
    pool = Pool(100, 100)
    prefill, decode = pool.pods
    prefill.note(chain(1, 10), found=0)
    decode.note(chain(1, 10))
    held_up = pack_uses(prefill.log.take(0, now=pool.now + 1), now=pool.now)
    pool.now += 0.05
    prefill.stream.ask(uses=held_up)

    assert pool.sizing().ceiling == 0


def test_a_block_that_nobody_saves_would_never_hit():
    pool = Pool(100)
    for _ in range(5):
        pool.pods[0].note(chain(1, 10), found=0)

    assert pool.sizing().ceiling == 0


def test_hits_on_blocks_from_before_the_metaservers_start_count():
    pool = Pool(100)
    pool.pods[0].note(chain(1, 10), found=6)

    assert rates(pool.sizing()) == [0.6] * 6
    assert "half the memory" not in pool.sizing().summary


@pytest.mark.parametrize("waits", [1, 10])
def test_no_memory_keeps_a_block_through_a_reset(waits):
    pool = Pool(1000)
    (pod,) = pool.pods
    pool.play(cycle(500, times=1))
    pod.stream.ask(since_reset=0)
    pod.cache.blocks.clear()

    pool.play(cycle(500, times=3))

    assert pool.sizing(after=waits).ceiling == 0.5


def test_members_that_do_not_share_do_not_lend_each_other_memory():
    pool = Pool(1000)
    pool.pods.append(Pod(pool, 2, 100_000, fingerprint="another"))
    for prompt in cycle(1100, times=5):
        pool.pods[0].serve(prompt)

    assert rates(pool.sizing())[1:3] == [0, 0.8]


def pool_with_disk(memory, disk, *, holds=None, policy="two-class"):
    """With `holds`, it really hits only as an LRU cache of that many blocks does."""
    pool = Pool(policy=policy)
    pool.pods = [Pod(pool, 1, memory, disk={"capacity_blocks": disk, "size": disk << 10, "write_rate": 100})]
    pool.pods[0].cache = Lru(holds) if holds else Tiers(memory, disk)
    return pool


def test_each_point_is_that_of_a_memory_with_a_disk_under_it():
    prompts = chats(1500, system=3, spread=200)

    sizing = pool_with_disk(400, 1500).play(prompts)

    by_memory = rates_of([Tiers(factor * 400, 1500) for factor in FACTORS], prompts)
    by_disk = rates_of([Tiers(400, factor * 1500) if factor else Lru(400) for factor in DISK_FACTORS], prompts)
    assert [point.hit_rate for point in sizing.points] == pytest.approx(by_memory, abs=0.01)
    assert [point.hit_rate for point in sizing.disk_points] == pytest.approx(by_disk, abs=0.01)
    assert sizing.new_disk_points == []


def test_a_pool_without_a_disk_is_told_what_one_would_gain():
    sizing = Pool(100).play(cycle(1000, times=5))

    assert {point.memory_factor: point.hit_rate for point in sizing.new_disk_points} == {4: 0, 16: 0.8, 64: 0.8}
    assert sizing.disk_points == []


@pytest.mark.parametrize("memory", [1000, 100])
def test_the_curve_spans_disks_of_a_hundred_or_a_thousand_times_the_memory(memory):
    near, far = cycle(memory * 3 // 2, times=4), cycle(150_000, times=2, length=500, first=1000)
    pool = pool_with_disk(memory, 100_000)

    sizing = pool.play(near * (20_000 // memory) + far)

    on_disk = (120_000 - memory * 3 // 2) / 420_000
    expected = [0, on_disk, on_disk, on_disk + 150 / 420, on_disk + 150 / 420]
    assert [point.hit_rate for point in sizing.disk_points] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("disk", "blocks", "sentence"),
    [
        (2000, 4000, "Twice the disk would raise the hit rate from 0% to 80%."),
        (2000, 10_000, "It would take over four times the disk to raise the hit rate from 0% towards 80%."),
        (100, 1500, "Twice the memory would raise the hit rate from 0% to 80%."),
        (2000, 1900, "Neither more memory or disk nor another policy would raise the hit rate of 80%."),
        (2000, 900, "raise the hit rate of 80%, and half the disk would do."),
    ],
)
def test_the_summary_advises_on_the_disk_before_the_memory(disk, blocks, sentence):
    assert pool_with_disk(1000, disk).play(cycle(blocks, times=5)).summary.endswith(sentence)


@pytest.mark.parametrize(
    ("held_back", "blocks", "holds", "costs_hits"),
    [(True, 2000, 1000, True), (False, 2000, 1000, False), (True, 2000, None, False), (True, 500, 100, False)],
    ids=["held back and missed", "missed for another cause", "never asked for again", "missed in memory"],
)
def test_the_write_rate_is_named_only_when_it_costs_hits(held_back, blocks, holds, costs_hits):
    pool = pool_with_disk(1000, 4000, holds=holds)
    pool.pods[0].tell(held_back=held_back)

    sizing = pool.play(cycle(blocks, times=5))

    assert (sizing.write_rate_costs_hits, "writeRate" in sizing.summary) == (costs_hits, costs_hits)


def test_what_the_write_rate_costs_is_not_put_down_to_the_policy_or_the_memory():
    pool = pool_with_disk(1000, 1000, holds=500)
    for pod in (pool.pods[0], Pod(pool, 2, 1000)):
        pod.stream.save(1, 2, 3)
    pool.pods[0].tell(held_back=True)

    sizing = pool.play(cycle(1500, times=5) + cycle(2000, times=5, first=100))

    assert sizing.keeper_hit_rate is None
    assert sizing.summary == (
        "The hit rate is 0% where the disks allow 34%, because writeRate has kept blocks from being written: "
        "raise spec.disk.writeRate, if the drives can take the wear."
    )


@pytest.mark.parametrize(
    ("since", "hours", "costs_hits"),
    [({"written": 3000}, 1, True), ({"written": 4000}, 1, False), ({"write_rate": 200}, 1, False), ({}, 25, False)],
    ids=["an hour later", "once the disk has turned over", "once the rate is raised", "a day later"],
)
def test_blocks_that_were_held_back_are_remembered_while_the_disk_would_have_them(since, hours, costs_hits):
    pool = pool_with_disk(1000, 4000, holds=1000)
    pool.pods[0].tell(held_back=True)
    pool.sizing()
    pool.pods[0].tell(held_back=False, **since)
    pool.sizing()
    pool.sizing(after=3600 * hours)

    assert pool.play(cycle(2000, times=5)).write_rate_costs_hits == costs_hits


def test_a_sick_disk_that_costs_hits_is_named():
    pool = pool_with_disk(1000, 4000, holds=1000)
    pool.pods[0].tell(notices={"disk": "It is full."})

    assert "allow 80%, and the disk of pod is in trouble" in pool.play(cycle(2000, times=5)).summary


def test_the_write_rate_is_given_for_all_disks_and_the_busiest_even_with_no_lookup():
    pool = pool_with_disk(1000, 4000)
    pool.pods += [Pod(pool, 2, 1000, disk={"size": 86_400}), Pod(pool, 3, 1000)]
    pool.pods[0].tell(size=86_400, recent_write_rate=3, drive_writes_per_day=3)

    sizing = pool.sizing()

    assert (sizing.disk_write_rate, sizing.drive_writes_per_day, sizing.busiest_drive_writes_per_day) == (3, 1.5, 3)


@pytest.mark.parametrize(("written", "is_too_early"), [(0, True), (500, False)])
def test_blocks_that_a_member_adopts_have_no_known_history(written, is_too_early):
    pool = pool_with_disk(1000, 4000)
    pool.sizing()
    pool.pods[0].tell(blocks=500, written=written)

    early = pool.play(cycle(1100, times=1))
    pool.sizing(after=300)
    later = pool.play(cycle(1100, times=1, first=1000))

    assert ("too early" in early.summary, "too early" in later.summary) == (is_too_early, False)


def test_a_sidecars_log_and_the_metaservers_queue_are_bounded():
    pool, log = Pool(1000), UseLog()
    for number in range(100):
        log.note(keys_of(chain(number, 4096)), found=0, now=0)
    uses = log.take(0, now=0)
    for _ in range(10):
        pool.pods[0].stream.ask(uses=pack_uses(uses, now=0))

    assert len(uses.hashes) == MAX_LOGGED_KEYS
    assert 0 < pool.sizing().blocks <= sizer.MAX_QUEUED


@pytest.mark.parametrize(
    ("call", "fields"),
    [
        ((0, 1, 0, 2, 0), {}),
        ((0, 1, 2, 1, 0), {}),
        ((0, 1, 1, 1, 2), {}),
        ((np.nan, 1, 0, 1, 0), {}),
        ((0, 1, 0, 1, 0), {"level": 64}),
        ((0, 1, 0, 1, 0), {"calls": b"short"}),
    ],
)
def test_a_malformed_sample_ends_its_stream(call, fields):
    uses = pb.Uses(**{"calls": np.array([call], CALL).tobytes(), "hashes": bytes(8)} | fields)

    with pytest.raises(Aborted, match="INVALID_ARGUMENT"):
        Pool(1000).pods[0].stream.ask(uses=uses)
