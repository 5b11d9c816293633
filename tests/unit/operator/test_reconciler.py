"""A reconciler's passes, against an API server and a metaserver in memory and a clock that the test moves."""

import asyncio
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from kvpool_common.address import Address
from kvpool_common.api.hand_over import HandOver
from kvpool_operator.kube.api import ApiError
from kvpool_operator.kube.models import NO_RULES
from kvpool_operator.reconciler import FIGURES_SECONDS, PASS_SECONDS, RESYNC_SECONDS, RETRY_SECONDS, Reconciler
from kvpool_operator.status.metaserver_client import MetaserverStatus
from tests.unit.operator.builders import IMAGE, FakeClock, limit_range, member, pod, pool

SERVICE_IP = "10.96.0.7"
OVER_QUOTA = ApiError("exceeded quota", 403)


def with_metadata(stored, **fields):
    return replace(stored, metadata=replace(stored.metadata, **fields))


class FakeApi:
    """Holds one pool. `failures` has the error for each method that is to fail, and `calls` each method called."""

    def __init__(self):
        self.turn = asyncio.Semaphore()
        self.stored_pool, self.stored_pods, self.objects = pool(), [pod("a")], {}
        self.stored_events, self.events = {}, []  # those of hand-overs by name, and the others' type and reason
        self.stored_rules = NO_RULES
        self.ready_replicas = 1
        self.failures, self.calls = {}, []

    def called(self, method):
        self.calls.append(method)
        if method in self.failures:
            raise self.failures[method]

    async def pool(self, namespace, name):
        self.called("pool")
        return self.stored_pool

    async def rules(self, namespace):
        return self.stored_rules

    async def pods(self, namespace, pool, *, not_older_than):
        self.called("pods")
        self.pods_version = not_older_than
        return list(self.stored_pods)

    async def set_status(self, pool, status):
        self.called("set_status")
        if pool != self.stored_pool:
            raise ApiError("the object has been modified", 409)
        self.stored_pool = replace(self.stored_pool, status=status)
        return self.stored_pool

    async def existing(self, manifest):
        return self.objects.get(manifest["kind"])

    async def apply(self, manifest):
        self.called("apply")
        self.objects[manifest["kind"]] = manifest
        return {"spec": {"clusterIP": SERVICE_IP}, "status": {"readyReplicas": self.ready_replicas}}

    async def create_if_absent(self, manifest):
        if manifest["kind"] == "Event" and not manifest["reason"].startswith("HandOver"):
            self.events.append((manifest["type"], manifest["reason"]))
            return
        self.called("create_if_absent")
        if manifest["kind"] == "Event":
            self.stored_events.setdefault(manifest["metadata"]["name"], manifest)
        else:
            self.objects.setdefault(manifest["kind"], manifest)


class PoolUnderTest:
    def __init__(self):
        self.api, self.clock = FakeApi(), FakeClock()
        self.events = self.api.events
        self.members, self.answers_to_lose = [member("a")], 0
        self.hand_overs = []
        self.start_operator()

    def start_operator(self):
        self.reconciler = Reconciler(
            self.api.stored_pool,
            IMAGE,
            api=self.api,
            fetch_status=self.fetch_status,
            clock=self.clock,
        )

    async def fetch_status(self, address):
        assert address == Address(SERVICE_IP, 7470)
        if self.answers_to_lose:
            self.answers_to_lose -= 1
            return None
        return MetaserverStatus(self.members, 1.0, self.hand_overs)

    def reconcile(self, *, after=0):
        """Make a pass so many seconds later, and return the calls that it made."""
        self.clock.seconds += after
        self.api.calls.clear()
        assert asyncio.run(self.reconciler.reconcile())
        return set(self.api.calls)

    def edit(self, **spec):
        stored = self.api.stored_pool
        edited = replace(stored, spec=pool(**spec).spec)
        self.api.stored_pool = with_metadata(edited, generation=stored.metadata.generation + 1)
        self.reconciler.pool_changed(self.api.stored_pool)

    def leave(self, *pods):
        self.hand_overs += [HandOver(id=name, name=name, finished=True, handed_over=8) for name in pods]

    @property
    def pods_with_events(self):
        return [event["message"].partition(":")[0] for event in self.api.stored_events.values()]

    @property
    def status(self):
        return self.api.stored_pool.status

    @property
    def reasons(self):
        return [condition["reason"] for condition in self.status["conditions"]]


@pytest.fixture
def new():
    return PoolUnderTest()


@pytest.fixture
def serving(new):
    new.reconcile()
    new.events.clear()
    return new


def holding(blocks):
    return [member("a", classes={"retained": {"blocks": blocks}})]


def test_the_first_pass_makes_the_objects_and_reports_the_pool(new):
    new.reconcile()

    assert new.api.objects.keys() == {"Secret", "Service", "Deployment"}
    assert (new.reasons, new.status["members"]) == (["Serving", "AllPodsSharing"], 1)
    assert new.events == [("Normal", "AllPodsSharing"), ("Normal", "Serving")]


def test_while_nothing_changes_a_pass_makes_no_call_and_posts_no_event(serving):
    serving.reconciler.pool_changed(serving.api.stored_pool)  # the echo of its own status

    assert serving.reconcile(after=RESYNC_SECONDS - 1) == set()
    assert serving.events == []


def test_a_resync_makes_up_for_lost_watch_events(serving):
    serving.api.objects.clear()
    serving.api.stored_pods.append(pod("b", sidecar=False))

    serving.reconcile(after=RESYNC_SECONDS)

    assert serving.api.objects.keys() == {"Secret", "Service", "Deployment"}
    assert serving.reasons == ["Serving", "SidecarNotInjected"]


def test_a_change_of_the_objects_applies_them_again_and_keeps_the_token(serving):
    before = dict(serving.api.objects)
    del serving.api.objects["Service"]
    serving.reconciler.objects_changed()

    assert serving.reconcile() == {"pool", "create_if_absent", "apply"}
    assert serving.api.objects == before


def test_a_change_of_the_pods_reads_only_them_and_no_older_than_the_newest_event(serving):
    serving.reconciler.pods_changed(12)
    serving.reconciler.pods_changed(11)

    assert serving.reconcile() == {"pods"}
    assert serving.api.pods_version == 12


def test_a_new_spec_reaches_the_metaserver_and_the_status(serving):
    serving.edit(reclaim={"policy": "lru"})

    serving.reconcile()

    [container] = serving.api.objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert "--policy=lru" in container["args"]
    assert serving.status["observedGeneration"] == 2


def test_a_new_spec_does_not_wait_for_the_next_pass(new):
    async def edit_and_delete():
        running = asyncio.create_task(new.reconciler.run())
        await asyncio.sleep(0)  # the first pass
        new.edit(size="2Gi")
        new.api.stored_pool = None
        await asyncio.wait_for(running, PASS_SECONDS / 2)

    asyncio.run(edit_and_delete())

    assert new.api.calls.count("pool") == 2


@pytest.mark.parametrize(
    "found", [None, with_metadata(pool(), uid="another"), with_metadata(pool(), deletion_timestamp=datetime.now(UTC))]
)
def test_the_objects_of_a_pool_that_is_gone_replaced_or_going_are_not_made_again(serving, found):
    serving.api.stored_pool = found
    serving.api.objects.clear()
    serving.reconciler.objects_changed()

    assert not asyncio.run(serving.reconciler.reconcile())
    assert serving.api.objects == {}


def test_an_object_of_the_users_with_the_same_name_is_left_alone(new):
    theirs = {"Deployment": {"metadata": {"name": "chat-metaserver"}}}
    new.api.objects = dict(theirs)

    new.reconcile()

    assert new.api.objects == theirs
    assert "A Deployment named chat-metaserver is not kvpool's" in new.status["conditions"][0]["message"]


def test_a_refusal_is_reported_once_and_retried_less_and_less_often(new):
    new.api.failures["apply"] = OVER_QUOTA
    new.reconcile()

    retried_at = [second for second in range(5, 200, 5) if "apply" in new.reconcile(after=5)]

    assert retried_at == [10, 30, 70, 130, 190]
    assert "refused: exceeded quota." in new.status["conditions"][0]["message"]
    assert new.events == [("Warning", "ApplyFailed")]


def test_after_a_success_the_next_refusal_is_retried_soon_again(new):
    new.api.failures["apply"] = OVER_QUOTA
    new.reconcile()
    new.api.failures.clear()
    new.reconcile(after=RETRY_SECONDS)
    assert new.reasons[0] == "Serving"

    new.api.failures["apply"] = OVER_QUOTA
    new.reconcile(after=RESYNC_SECONDS)

    assert "apply" in new.reconcile(after=RETRY_SECONDS)


@pytest.mark.parametrize(("ready_replicas", "reason"), [(0, "ApplyFailed"), (1, "Serving")])
def test_a_refused_token_counts_only_while_the_metaserver_is_not_ready(new, ready_replicas, reason):
    new.api.failures["create_if_absent"] = OVER_QUOTA
    new.api.ready_replicas = ready_replicas

    new.reconcile()

    assert new.reasons[0] == reason


def test_a_metaserver_that_is_starting_is_no_cause_for_an_event(new):
    new.api.ready_replicas = 0

    new.reconcile()

    assert (new.reasons, new.events) == (["MetaserverStarting", "MetaserverNotReady"], [])


@pytest.mark.parametrize("method", ["pool", "create_if_absent", "apply", "pods", "set_status"])
def test_a_silent_api_server_is_logged_once_not_blamed_on_the_pool_and_tried_again(new, method, caplog):
    new.api.failures[method] = ApiError("the API server does not answer")
    new.reconcile()
    new.reconcile(after=PASS_SECONDS)
    assert (new.status, new.events, caplog.messages) == ({}, [], ["llm/chat: the API server does not answer"])
    assert new.reconciler.is_failing

    new.api.failures.clear()
    new.reconcile(after=PASS_SECONDS)

    assert (new.reasons, new.reconciler.is_failing) == (["Serving", "AllPodsSharing"], False)


def test_figures_alone_are_written_only_now_and_then(serving):
    serving.members = holding(5)

    assert serving.reconcile(after=FIGURES_SECONDS - 1) == set()
    assert serving.reconcile(after=1) == {"set_status"}
    assert serving.status["blocks"]["retained"] == 5


def test_any_other_change_is_written_at_once_with_the_figures(serving):
    serving.members = [*holding(5), member("b")]

    serving.reconcile()

    assert (serving.status["members"], serving.status["blocks"]["retained"]) == (2, 5)


def test_one_lost_answer_of_the_metaserver_changes_nothing(serving):
    serving.answers_to_lose = 1

    assert serving.reconcile() == set()
    assert serving.clock.seconds == PASS_SECONDS


def test_an_unreachable_metaserver_is_reported_with_no_figures_and_so_is_its_return(serving):
    serving.answers_to_lose = 2

    serving.reconcile()
    assert serving.reasons == ["MetaserverUnreachable", "MetaserverNotReady"]
    assert serving.status.keys() == {"observedGeneration", "conditions"}

    serving.reconcile()
    assert serving.events == [("Warning", "MetaserverUnreachable"), ("Normal", "AllPodsSharing"), ("Normal", "Serving")]


def test_a_fault_is_posted_once_while_it_lasts_and_again_if_it_returns(serving):
    faulty = [member("a", notices={"engineRefused": "Other size."})]

    for members in (faulty, faulty, [member("a")], faulty):
        serving.members = members
        serving.reconcile(after=PASS_SECONDS)

    assert serving.events == [("Warning", "EngineRefused"), ("Normal", "AllPodsSharing"), ("Warning", "EngineRefused")]


def test_each_hand_over_gets_one_event_also_once_the_last_pod_has_gone(serving):
    serving.leave("x", "y")
    serving.reconcile()
    serving.leave("a")
    serving.members, serving.api.stored_pods = [], []
    serving.reconciler.pods_changed(2)
    serving.reconcile()

    assert serving.reasons == ["Serving", "NoPods"]
    assert serving.pods_with_events == ["Pod x", "Pod y", "Pod a"]
    assert serving.reconcile() == set()


def test_an_event_that_has_expired_is_not_posted_again_after_an_outage_and_a_restart(serving):
    serving.leave("x", "y")
    serving.reconcile()
    serving.api.stored_events.clear()
    serving.answers_to_lose = 2
    serving.reconcile()

    serving.leave("z")
    serving.start_operator()
    serving.reconcile()

    assert serving.pods_with_events == ["Pod z"]


def test_an_operator_that_ends_between_an_event_and_the_status_does_not_post_it_twice(serving):
    serving.leave("x")
    serving.api.failures["set_status"] = ApiError("the API server does not answer")
    serving.reconcile()
    serving.api.failures.clear()

    serving.start_operator()
    serving.reconcile()

    assert serving.pods_with_events == ["Pod x"]
    assert [serving.status["lastHandOverEvent"]] == list(serving.api.stored_events)


def test_the_hand_overs_of_a_new_metaserver_are_all_posted(serving):
    serving.leave("x")
    serving.reconcile()

    serving.hand_overs.clear()
    serving.leave("y", "z")
    serving.reconcile()

    assert serving.pods_with_events == ["Pod x", "Pod y", "Pod z"]


def test_a_refused_event_holds_up_no_status_and_is_posted_later(serving):
    serving.leave("x")
    serving.members = [member("a"), member("b")]
    serving.api.failures["create_if_absent"] = OVER_QUOTA
    serving.reconcile()
    assert (serving.status["members"], serving.pods_with_events) == (2, [])
    assert serving.reconcile(after=PASS_SECONDS) == set()

    serving.api.failures.clear()
    serving.reconcile(after=RESYNC_SECONDS)

    assert serving.pods_with_events == ["Pod x"]


def test_a_fleet_that_will_outgrow_the_metaservers_memory_is_warned_of_while_its_pools_are_empty():
    under_test = PoolUnderTest()
    under_test.members = [member(f"pod-{number}", capacity_blocks=8192) for number in range(1000)]
    under_test.reconcile()
    assert under_test.status["conditions"][0]["reason"] == "Serving"

    under_test.members = [member(f"pod-{number}", capacity_blocks=32768) for number in range(1000)]
    under_test.reconcile(after=PASS_SECONDS)

    ready = under_test.status["conditions"][0]
    assert (ready["type"], ready["status"], ready["reason"]) == ("Ready", "True", "MetaserverMemoryLow")
    assert [kind for kind, reason in under_test.events if reason == "MetaserverMemoryLow"] == ["Warning"]

    under_test.edit(metaserver={"resources": {"limits": {"memory": ready["message"].split()[-1].rstrip(".")}}})
    under_test.reconcile(after=PASS_SECONDS)
    assert under_test.status["conditions"][0]["reason"] == "Serving"


def test_a_status_that_another_wrote_meanwhile_is_read_before_it_is_replaced_and_no_event_is_posted(serving, caplog):
    theirs = serving.status | {"members": 7}
    serving.api.stored_pool = replace(serving.api.stored_pool, status=theirs)
    serving.members = [member("a", notices={"engineRefused": "Other size."})]

    serving.reconcile()
    assert (serving.status, serving.events, caplog.messages) == (theirs, [], [])

    serving.reconcile()
    assert (serving.status["members"], serving.events) == (1, [("Warning", "EngineRefused")])


@pytest.mark.parametrize("members", [[member("a")], []], ids=["healthy", "a fault that has had its grace"])
def test_a_successor_changes_no_status_and_repeats_no_event(serving, members):
    serving.members = [member("a", stats={"localHits": 1, "misses": 1})]
    serving.reconcile()
    serving.members = members
    for _ in range(2):
        serving.reconcile(after=20)
    assert serving.status["hitRate"] == 0.5
    serving.events.clear()

    serving.start_operator()

    assert "set_status" not in serving.reconcile(after=PASS_SECONDS)
    assert serving.events == []


def test_a_metaserver_whose_limit_a_rule_has_lowered_is_judged_by_that_limit(new):
    new.api.stored_rules = limit_range(max={"memory": "256Mi"})
    new.members = [member("a", capacity_blocks=5_000_000)]

    new.reconcile()

    assert "its memory limit of 256Mi" in new.status["conditions"][0]["message"]
