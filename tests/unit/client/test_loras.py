"""Which requests with a LoRA adapter load and save, on an engine of two ranks."""

import itertools

import pytest

from kvpool.engine.lora_content import ExpectedLora, LoraLoad
from kvpool.engine.scheduler.loras import Lora, Loras
from kvpool.protocol.bypass import Bypass
from tests.unit.client.fake_engine import FakeRequest, FakeScheduler, offer, pool_keys

SUPPORT = Lora(1, "support", "/loras/support")


class Engine(FakeScheduler):
    def __init__(self, *, can_evict=True):
        super().__init__()
        self.has_old_requests, self.evictions = False, 0
        self.loras = Loras(ranks=2, void_saves=self.saves.void_lora, try_evict=self._try_evict if can_evict else None)
        self._serials, self._names = itertools.count(1), map(str, itertools.count())

    def load(self, content, lora=SUPPORT, ranks=(0, 1)):
        self.loras.note_loads(LoraLoad(rank, next(self._serials), lora.number, lora.path, content) for rank in ranks)

    def admit(self, lora=SUPPORT):
        return self.track(FakeRequest(9, request_id=next(self._names)), lora=self.loras.admit(lora))

    def finds(self, request):
        assert self.manager.search(request.view.request_id, 0, lambda: 0)
        return len(request.search.present) if request.search else 0

    def _try_evict(self, blocks):
        self.evictions += not self.has_old_requests
        return not self.has_old_requests


@pytest.fixture
def engine():
    return Engine()


def with_saved_blocks(content):
    engine = Engine()
    engine.load(content)
    engine.save(offer(engine.admit(), 4, 8))
    return engine


@pytest.mark.parametrize(("content", "found"), [("old", 2), ("new", 0)])
def test_another_engine_finds_the_blocks_only_with_the_same_content(engine, content, found):
    engine.session.slots = with_saved_blocks("old").session.slots
    engine.load(content, SUPPORT._replace(number=7))

    assert engine.finds(engine.admit(SUPPORT._replace(number=7))) == found


def test_the_keys_of_an_adapter_are_not_those_of_the_base_model():
    saved = with_saved_blocks("old").session.slots

    assert len(saved) == 2
    assert saved.keys().isdisjoint(pool_keys(FakeRequest(9).keys_at(0, 4, 8)))


def test_a_load_tells_the_ranks_which_content_computed_its_blocks():
    engine = with_saved_blocks("old")
    request = engine.admit()

    job = engine.manager.start_load(request, request.view.keys_at(0, 4, 8))

    assert (job.grant.count, job.lora) == (2, ExpectedLora(1, "old"))


def test_a_request_that_loads_its_adapter_saves_once_the_content_is_known(engine):
    request = engine.admit()
    engine.save(offer(request, 4, 8))
    assert (engine.session.slots, engine.saves.need_steps()) == ({}, False)

    engine.load("old")

    assert engine.saves.need_steps()
    engine.save()
    assert engine.session.slots.keys() == with_saved_blocks("old").session.slots.keys()


def test_blocks_that_are_lost_before_the_content_is_known_count_as_dropped(engine):
    engine.step(offer(engine.admit(), 4, 8))

    engine.step(handed_out=[4])

    assert engine.session.counts["dropped"] == 1


def test_no_request_searches_until_every_rank_has_loaded_its_adapter(engine):
    engine.session.slots = with_saved_blocks("old").session.slots
    engine.load("old", ranks=[0])
    request = engine.admit()
    assert (engine.finds(request), request.lora.bypass) == (0, Bypass.LORA_NOT_LOADED)

    engine.load("old", ranks=[1])

    assert engine.finds(request) == 2


def test_ranks_that_hold_different_content_share_nothing(engine):
    early = engine.admit()
    engine.load("old", ranks=[0])
    engine.load("new", ranks=[1])

    assert early.lora.bypass == engine.admit().lora.bypass == Bypass.LORA_CHANGED


def test_loading_the_same_content_again_changes_nothing():
    engine = with_saved_blocks("old")
    request = engine.admit()

    engine.load("old")

    assert (engine.finds(request), engine.evictions) == (2, 0)


@pytest.mark.parametrize("content", ["new", Bypass.LORA_UNIDENTIFIED])
def test_other_content_on_one_rank_voids_the_saves_of_that_adapter_alone(engine, content):
    engine.load("old")
    request, base = engine.admit(), engine.track(FakeRequest(9, text="base"))
    copies, _ = engine.step(offer(request, 4), offer(base, 8))
    engine.session.is_full = True
    engine.step(offer(request, 12))
    engine.session.is_full = False

    engine.load(content, ranks=[1])
    engine.report(copies)
    engine.clock.now += 1
    engine.save()

    assert list(engine.session.slots) == pool_keys(base.view.keys_at(0, 8))
    assert (engine.session.leases, engine.saves.need_steps()) == ({}, False)
    assert engine.manager.keys_to_save(request, request.view.keys_at(0, 16)) == []


def test_the_new_content_saves_a_block_whose_old_copy_is_still_under_way(engine):
    engine.load("old")
    engine.step(offer(engine.admit(), 4, 8))
    engine.load("new")

    engine.save(offer(engine.admit(), 4, 8))

    assert engine.session.slots.keys() == with_saved_blocks("new").session.slots.keys()


def test_a_request_that_waits_stops_searching_when_its_adapter_changes():
    engine = with_saved_blocks("old")
    request = engine.admit()
    assert engine.finds(request) == 2

    engine.load("new")

    assert engine.finds(request) == 0


def test_new_requests_are_set_apart_until_the_old_contents_blocks_are_evicted(engine):
    engine.load("old")
    old = engine.admit()
    engine.load("new")
    engine.has_old_requests = True
    assert engine.loras.admit(SUPPORT) is None

    engine.has_old_requests = False

    assert [engine.loras.admit(SUPPORT).expected.content for _ in range(2)] == ["new", "new"]
    assert (engine.evictions, old.lora.bypass) == (1, Bypass.LORA_CHANGED)


def test_requests_that_are_set_apart_meet_only_those_of_their_own_salt_and_load(engine):
    engine.load("old")
    salts = [engine.loras.salt_apart(SUPPORT, salt) for salt in (None, None, "tenant")]
    engine.load("new")

    assert salts[0] == salts[1]
    assert len({*salts, engine.loras.salt_apart(SUPPORT, None)}) == 3


def test_an_adapter_stays_spoiled_where_the_engine_keeps_more_of_its_work_than_blocks():
    engine = Engine(can_evict=False)
    engine.load("old")
    engine.admit()

    engine.load("new")

    assert engine.admit().lora.bypass == Bypass.LORA_CHANGED


def test_a_new_number_with_other_content_spoils_the_requests_of_the_old_one(engine):
    """They hit each other's blocks in the engine's own cache."""
    engine.load("old")
    old, new = engine.admit(), engine.admit(SUPPORT._replace(number=2))

    engine.load("new", SUPPORT._replace(number=2))

    assert old.lora.bypass == new.lora.bypass == Bypass.LORA_CHANGED


def test_a_number_that_was_loaded_from_another_path_is_not_trusted(engine):
    engine.load("old")

    assert engine.admit(SUPPORT._replace(path="/loras/other")).lora.bypass == Bypass.LORA_UNIDENTIFIED


def test_a_report_that_was_overtaken_spoils_what_it_may_have_computed_but_is_not_the_latest(engine):
    request = engine.admit()
    engine.load("new")

    engine.loras.note_loads([LoraLoad(0, 0, SUPPORT.number, SUPPORT.path, "old")])

    assert request.lora.bypass == Bypass.LORA_CHANGED
    assert engine.loras.admit(SUPPORT).expected.content == "new"


def test_the_origin_names_the_model_and_the_content_while_both_are_known(engine):
    use = engine.loras.admit(SUPPORT)
    assert use.origin("model") is None
    engine.load("old")
    old = use.origin("model")
    assert old == with_saved_blocks("old").loras.admit(SUPPORT).origin("model")
    assert (use.origin(None), use.origin("other model") == old) == (None, False)

    engine.load("new")

    assert use.origin("model") is None
    assert engine.loras.admit(SUPPORT).origin("model") not in (None, old, "model")


@pytest.mark.parametrize(
    ("trouble", "counts"),
    [
        (lambda engine: engine.load("old"), {}),
        (lambda engine: None, {"lora_not_loaded": 1}),
        (lambda engine: engine.load(Bypass.LORA_CHANGED), {"lora_changed": 1}),
        (lambda engine: engine.manager.retire(), {"engine_retired": 1}),
        (lambda engine: setattr(engine.manager, "pool", None), {"engine_starting": 1}),
        (
            lambda engine: (engine.load("old"), setattr(engine.session.attachment, "connection", None)),
            {"sidecar_away": 1},
        ),
    ],
)
def test_a_request_that_could_not_search_is_counted_once_by_the_cause_at_its_admission(engine, trouble, counts):
    request = engine.admit()
    trouble(engine)

    for _ in range(2):  # as after a preemption
        engine.manager.end_search(request.view.request_id, 0)

    assert engine.manager.bypassed.take() == counts
    assert engine.manager.bypassed.take() == {}
