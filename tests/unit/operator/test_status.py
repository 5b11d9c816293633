from kvpool_operator.kube.models import NO_RULES
from kvpool_operator.status.conditions import Condition, Reason
from kvpool_operator.status.metaserver_client import MetaserverStatus
from kvpool_operator.status.metaserver_memory import memory_warning
from kvpool_operator.status.pool_status import HitRate, status_of
from tests.unit.operator.builders import NOW, SCHEMA, member, pod, pool

SERVING = {"Ready": Condition("True", Reason.SERVING, "")}


def counted(hits, misses):
    return [member("a", stats={"localHits": hits - hits // 2, "peerHits": hits // 2, "misses": misses})]


def test_the_hit_rate_covers_the_last_five_minutes_only():
    rate, pods = HitRate(), [pod("a")]
    assert rate.observe(pods, counted(1000, 0), NOW) is None  # from before the operator started
    assert rate.observe(pods, counted(1010, 20), NOW + 100) == 0.33
    assert rate.observe(pods, counted(1040, 20), NOW + 399) == 0.67
    assert rate.observe(pods, counted(1040, 20), NOW + 401) == 1
    assert rate.observe(pods, counted(1040, 20), NOW + 700) is None


def test_the_hit_rate_survives_restarts_of_the_metaserver_and_of_a_daemon():
    rate, pods = HitRate(), [pod("a", age=10)]
    assert rate.observe(pods, counted(10, 10), NOW) == 0.5
    assert rate.observe(pods, [], NOW + 1) == 0.5
    assert rate.observe(pods, counted(30, 10), NOW + 2) == 0.75
    assert rate.observe(pods, counted(0, 20), NOW + 3) == 0.5


def test_status_adds_up_the_members():
    classes = {"retained": {"blocks": 5}, "reclaimable": {"blocks": 2}}
    status = status_of(
        pool(), SERVING, MetaserverStatus([member(name, classes=classes) for name in "ab"], 1.2345, []), 0.5, NOW
    )
    del status["conditions"]
    assert status == {
        "observedGeneration": 1,
        "members": 2,
        "blocks": {"retained": 10, "reclaimable": 4},
        "redundancy": 1.23,
        "hitRate": 0.5,
    }


def test_status_adds_up_the_disks_and_gives_the_rates_of_the_busiest():
    held = {"size": 1000, "blocks": 3, "bytes": 300, "capacityBlocks": 9}
    members = [
        member("a", disk=held | {"recentWriteRate": 10.4, "driveWritesPerDay": 0.123}),
        member("b", disk=held | {"recentWriteRate": 200.7, "driveWritesPerDay": 2.468}),
        member("without"),
    ]

    status = status_of(pool(), SERVING, MetaserverStatus(members, 1, []), None, NOW)

    expected = {"blocks": 6, "bytes": 600, "capacityBlocks": 18, "writeRate": 201, "driveWritesPerDay": 2.47}
    assert status["disk"] == expected
    assert expected.keys() == SCHEMA["properties"]["status"]["properties"]["disk"]["properties"].keys()


def test_the_metaservers_memory_must_also_hold_the_blocks_on_disks():
    def warning(**disk):
        return memory_warning(pool(), NO_RULES, [member("a", capacityBlocks=1000, disk=disk)])

    assert warning() is None
    assert warning(capacityBlocks=50_000_000).reason == "MetaserverMemoryLow"


def test_status_does_not_change_with_time_alone():
    first = status_of(pool(), SERVING, None, None, NOW)
    assert status_of(pool(first), SERVING, None, None, NOW + 60) == first

    down = status_of(pool(first), {"Ready": Condition("False", Reason.APPLY_FAILED, "")}, None, None, NOW + 60)
    assert down["conditions"][0]["lastTransitionTime"] > first["conditions"][0]["lastTransitionTime"]


def test_the_sentence_on_sizing_is_shown_as_it_is():
    assert status_of(pool(), SERVING, MetaserverStatus([], 0, [], "Buy more."), None, NOW)["sizing"] == "Buy more."


def test_an_earlier_operators_hit_rate_stands_until_there_is_a_new_one_or_it_is_too_old():
    idle, busy, pods = HitRate(0.4), HitRate(0.4), [pod("a")]
    assert [idle.observe(pods, counted(9, 0), NOW + seconds) for seconds in (0, 299, 300)] == [0.4, 0.4, None]
    assert [busy.observe(pods, counted(9, misses), NOW + misses) for misses in (0, 1)] == [0.4, 0]
