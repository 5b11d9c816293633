"""A request waits for peers only while that answers sooner than computing, and time in the queue is free."""

import pytest

from kvpool.engine.scheduler.manager import MAX_PREFETCHES
from kvpool.protocol import deadlines
from kvpool.protocol.messages import PoolInfo, Progress
from tests.unit.client.fake_engine import FakeRequest, FakeScheduler, pool_keys

ENDS = range(4, 41, 4)
PREFILL_SIDE = {"do_remote_decode": True}


class Asking:
    """Peers have the ten blocks of each request, and take `fetching` seconds for them."""

    def __init__(self, *, fetching, computing):
        self.scheduler = FakeScheduler()
        self.manager, self.session, self.clock = self.scheduler.manager, self.scheduler.session, self.scheduler.clock
        self.session.pool_info = PoolInfo(sharing=True, decode_share=1.0)
        self.session.seconds_per_block = fetching / len(ENDS)
        if computing:
            self.manager.prefill.begin_step("step", [range(40)], 0)
            self.manager.prefill.end_step("step", computing)
        self.request = self.arrive("request")

    def arrive(self, name, *, at_peers=True):
        view = FakeRequest(41, request_id=name, text=name)
        self.session.at_peers.update(pool_keys(view.keys_at(0, *ENDS)) if at_peers else ())
        return self.scheduler.track(view, PREFILL_SIDE)

    def match(self, name, start=0):
        request = self.manager.requests[name]
        keys = request.view.keys_at(0, *ENDS[start // 4 :])
        return lambda: 4 * [*(key in request.search.present for key in keys), False].index(False)

    def ask(self, steps=1, name="request", start=0):
        answers = []
        for _ in range(steps):
            answers.append(self.manager.search(name, start, self.match(name, start)))
            self.end_step()
        return answers

    def admit(self, name="request"):
        """Ask until there is an answer, and return the hit."""
        while not self.manager.search(name, 0, self.match(name)):
            self.end_step()
        hit = self.match(name)()
        self.manager.end_search(name, hit)
        return hit

    def end_step(self, start=0):
        for name in self.manager.queued():
            self.manager.prefetch(name, start, self.match(name, start))
        self.manager.end_step()

    def start_fetch(self):
        assert self.ask(2) == [False, False]
        self.session.peers_answer = False

    def deliver(self, blocks, *, seconds_left):
        self.session.store(pool_keys(self.request.view.keys_at(0, *ENDS[:blocks])))
        self.session.progress = Progress(None, blocks, seconds_left)

    def slow_down(self, ends, *, seconds_per_block):
        self.session.seconds_of |= dict.fromkeys(pool_keys(self.request.view.keys_at(0, *ends)), seconds_per_block)

    def put_on_disk(self, ends):
        self.session.on_disk.update(pool_keys(self.request.view.keys_at(0, *ends)))

    def saves_prompt(self, request):
        return bool(self.manager.keys_to_save(request, request.view.keys_at(0, *ENDS)))


@pytest.mark.parametrize(
    ("fetching", "computing"),
    [(1, 2), (0, 0.001), (0.09, 0.001), (10, None)],
    ids=["it is quicker", "the source is not measured", "it is quick", "the engine is not measured"],
)
def test_a_fetch_is_awaited(fetching, computing):
    engine = Asking(fetching=fetching, computing=computing)

    assert engine.admit() == 40
    assert (engine.session.counts["skipped_fetches"], engine.saves_prompt(engine.request)) == (0, False)


def test_a_slower_fetch_is_only_probed_and_the_engine_saves_the_prompt_itself():
    engine = Asking(fetching=3, computing=1)

    assert engine.admit() == 0

    assert engine.session.fetched == []
    assert (engine.session.counts["probes"], engine.session.counts["skipped_fetches"]) == (1, 10)
    assert engine.saves_prompt(engine.request)


@pytest.mark.parametrize(("slow", "hit"), [(ENDS[6:], 24), (ENDS[2:4], 8), (ENDS[:2], 0)])
def test_a_slow_source_costs_only_the_blocks_from_its_first_one_on(slow, hit):
    engine = Asking(fetching=0.1, computing=1)
    engine.slow_down(slow, seconds_per_block=1)

    assert engine.admit() == hit

    assert len(engine.session.fetched) == hit // 4
    assert (engine.session.counts["probes"], engine.session.counts["skipped_fetches"]) == (1, 10 - hit // 4)
    assert not engine.session.leases


def test_a_quick_head_that_stalls_is_given_up():
    engine = Asking(fetching=0.1, computing=1)
    engine.slow_down(ENDS[6:], seconds_per_block=1)
    engine.start_fetch()
    assert engine.ask() == [False]

    engine.clock.now = deadlines.STALLED_FETCH + 0.1

    assert (engine.admit(), engine.session.counts["cancelled"]) == (0, 1)


@pytest.mark.parametrize(("fetching", "slow"), [(0.5, False), (0, False), (3, True)])
def test_peers_count_as_slow_for_all_prompts_until_a_fetch_beats_computing(fetching, slow):
    engine = Asking(fetching=3, computing=1)
    engine.admit()
    engine.session.seconds_per_block = fetching / len(ENDS)
    engine.arrive("next")
    engine.admit("next")

    cold = engine.arrive("cold", at_peers=False)
    engine.admit("cold")

    assert (engine.session.peers_are_slow, engine.saves_prompt(cold)) == (slow, slow)


@pytest.mark.parametrize(("fetching", "hit"), [(0.5, 40), (3, 0)], ids=["fast", "slow"])
@pytest.mark.parametrize("slow", [False, True])
def test_the_pods_own_disk_is_weighed_like_a_peer_and_says_nothing_of_peers(fetching, hit, slow):
    engine = Asking(fetching=fetching, computing=1)
    engine.put_on_disk(ENDS)
    engine.session.peers_are_slow = slow

    assert (engine.admit(), engine.session.peers_are_slow) == (hit, slow)
    assert engine.session.counts["probes"] == (hit == 0)


@pytest.mark.parametrize(("on_disk", "slow"), [(ENDS[6:], False), (ENDS[:6], True)], ids=["the disk", "the peers"])
def test_of_two_sources_the_slow_one_gets_the_blame(on_disk, slow):
    engine = Asking(fetching=0.1, computing=1)
    engine.slow_down(ENDS[6:], seconds_per_block=1)
    engine.put_on_disk(on_disk)

    assert (engine.admit(), engine.session.peers_are_slow) == (24, slow)


def test_peers_are_not_blamed_beside_a_disk_that_was_not_measured():
    engine = Asking(fetching=0.1, computing=1)
    engine.slow_down(ENDS[6:], seconds_per_block=0)
    engine.put_on_disk(ENDS[6:])
    engine.start_fetch()

    engine.deliver(6, seconds_left=5)

    assert (engine.admit(), engine.session.peers_are_slow) == (24, False)


def test_a_fetch_that_is_only_awaited_for_being_small_does_not_show_that_peers_are_fast():
    engine = Asking(fetching=0.09, computing=0.01)
    engine.session.peers_are_slow = True

    assert engine.admit() == 40
    assert engine.session.peers_are_slow


@pytest.mark.parametrize(("seconds_left", "answered"), [(0.4, False), (0.6, True)])
def test_a_running_fetch_is_weighed_against_computing_what_it_has_not_brought(seconds_left, answered):
    engine = Asking(fetching=0, computing=1)
    engine.start_fetch()

    engine.deliver(5, seconds_left=seconds_left)

    assert engine.ask() == [answered]


def test_a_fetch_that_is_given_up_leaves_its_head_as_the_hit():
    engine = Asking(fetching=0, computing=1)
    engine.start_fetch()
    engine.deliver(3, seconds_left=5)

    assert engine.admit() == 12
    assert (engine.session.counts["cancelled"], engine.session.counts["probes"]) == (1, 0)


@pytest.mark.parametrize(("computing", "patience"), [(0.01, deadlines.STALLED_FETCH), (6, 3)])
def test_a_stalled_fetch_is_awaited_for_as_long_as_computing_the_rest_takes(computing, patience):
    engine = Asking(fetching=0, computing=computing)
    engine.start_fetch()
    engine.clock.now = 0.5
    engine.deliver(5, seconds_left=0)
    engine.ask()

    engine.clock.now = 0.5 + patience - 0.1
    assert engine.ask() == [False]
    engine.clock.now = 0.5 + patience + 0.1
    assert engine.admit() == 20

    assert (engine.saves_prompt(engine.request), engine.session.peers_are_slow) == (True, False)


def test_a_request_in_the_queue_is_fetched_however_slow_that_is():
    engine = Asking(fetching=3, computing=1)
    engine.end_step(), engine.end_step()
    engine.clock.now = 5

    assert engine.ask() == [True]
    assert engine.admit() == 40


def test_so_is_one_that_has_its_answer_but_waits_for_device_memory():
    engine = Asking(fetching=3, computing=1)

    assert engine.ask(2) == [False, True]

    assert (engine.admit(), engine.session.counts["skipped_fetches"]) == (40, 0)


def test_nothing_is_awaited_that_the_device_has_got_meanwhile():
    engine = Asking(fetching=0, computing=1)
    engine.start_fetch()

    assert engine.ask(start=40) == [True]


@pytest.mark.parametrize(("waited", "start"), [(deadlines.LOCATE + 1, 0), (0, 8)], ids=["long ago", "for less"])
def test_peers_are_asked_again_if_what_a_prefetch_has_learned_may_not_do(waited, start):
    engine = Asking(fetching=0, computing=1)
    listed, engine.session.at_peers = engine.session.at_peers, set()
    engine.end_step(start), engine.end_step(start)
    engine.clock.now, engine.session.at_peers = waited, listed

    assert engine.admit() == 40


@pytest.mark.parametrize(
    ("capacity", "engines", "prefetched"), [(10_000, 1, MAX_PREFETCHES), (100, 1, 2), (100, 2, 1), (39, 1, 0)]
)
def test_only_the_first_few_are_prefetched_and_hold_at_most_a_quarter_of_the_pool(capacity, engines, prefetched):
    engine = Asking(fetching=0, computing=1)
    engine.session.capacity, engine.session.pool_info = capacity, PoolInfo(sharing=True, engines=engines)
    for number in range(20):
        engine.arrive(str(number))

    for _ in range(5):
        engine.end_step()

    assert len(engine.session.fetched) == prefetched * len(ENDS)


def test_a_request_that_ends_in_the_queue_cancels_its_fetch():
    engine = Asking(fetching=0, computing=1)
    engine.end_step(), engine.end_step()

    engine.manager.finish("request")

    assert (engine.session.counts["cancelled"], engine.manager.queued()) == (1, [])


def test_a_prefetch_that_never_ends_is_not_followed_by_a_second_wait():
    engine = Asking(fetching=0, computing=None)
    engine.end_step(), engine.end_step()
    engine.session.peers_answer, engine.clock.now = False, deadlines.LOCATE + 1
    assert engine.ask() == [False]

    engine.clock.now = deadlines.WHOLE_FETCH

    assert engine.ask() == [True]


@pytest.mark.parametrize(("fetching", "slow"), [(0.5, False), (3, True)])
def test_a_prefetch_shows_that_peers_are_fast_again_only_if_it_beats_computing(fetching, slow):
    engine = Asking(fetching=fetching, computing=1)
    engine.session.peers_are_slow = True
    engine.end_step(), engine.end_step()

    assert (engine.admit(), engine.session.peers_are_slow) == (40, slow)
