from kvpool_common.api.hand_over import HandOver
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_metaserver.directory.hand_overs import KEPT, RECENT_SECONDS, SILENT_SECONDS, HandOvers
from kvpool_metaserver.directory.members import Member
from tests.unit.metaserver.streams import Stream, service_with
from tests.unit.nodes import keys

LEAVING = pb.Leaving(fingerprint="model")


def record(name="a", **fields):
    return HandOver(**{"id": name, "block_bytes": 10, "handed_over": 3, "lost": 2, "cause": "noTime"} | fields)


def takers_of(giver):
    return [member.name for member in giver.ask(leaving=LEAVING).takers.members]


def test_takers_are_alike_or_new_and_stay_and_are_of_a_release_that_takes():
    service = service_with()
    giver = Stream(service, 1, fingerprint="model")
    others = [
        Stream(service, 2, fingerprint="model", free_blocks=1),
        Stream(service, 3),
        Stream(service, 4, fingerprint="model", free_blocks=9),
        Stream(service, 5, fingerprint="another"),
        Stream(service, 6, fingerprint="model", takes_over=False),
        Stream(service, 7, fingerprint="model", group="open"),
        Stream(service, 8, fingerprint="model", hand_over=HandOver()),
    ]

    assert takers_of(giver) == ["pod-4", "pod-2", "pod-3"]
    assert takers_of(others[0]) == ["pod-4", "pod-3"]


def test_in_a_large_fleet_a_giver_is_told_of_few_takers_and_new_pods_are_among_them():
    service = service_with()
    streams = [Stream(service, port, fingerprint="model", free_blocks=port) for port in range(1, 100)]
    streams.append(Stream(service, 100))

    assert takers_of(streams[0]) == [f"pod-{port}" for port in [*range(99, 87, -1), 100]]


def test_a_leaving_members_blocks_can_be_fetched_but_nobody_counts_on_them():
    service = service_with()
    leaving, staying = Stream(service, 1), Stream(service, 2)
    leaving.save(1, 2)
    leaving.ask(leaving=LEAVING)

    assert staying.save(2).owner_counts == b"\x01\x00"
    assert staying.owners(1) == [0b01]
    assert leaving.ask(staying_query=keys(1, 2, 3).tobytes()).held_by_staying == b"\x00\x01\x00"


def test_a_hand_over_counts_once_however_often_it_is_heard():
    hand_overs = HandOvers()
    hand_overs.hear(record(handed_over=1), now=0)
    for now in (1, 2):
        hand_overs.hear(record(finished=True), now=now)
    hand_overs.hear(record("nothing to give", handed_over=0, lost=0, finished=True), now=2)
    hand_overs.expire(100)

    summary = hand_overs.summary(100)

    assert summary[:3] == ([record(finished=True)], {"handed_over": 3, "lost": 2}, {"handed_over": 30, "lost": 20})


def test_one_that_falls_silent_counts_as_interrupted_with_its_last_figures():
    hand_overs = HandOvers()
    hand_overs.hear(record(grace_seconds_needed=40), now=0)
    hand_overs.expire(SILENT_SECONDS)
    assert hand_overs.summary(SILENT_SECONDS).latest == []

    hand_overs.expire(SILENT_SECONDS + 1)

    assert hand_overs.summary(10).latest == [record(grace_seconds_needed=40, finished=True, cause="interrupted")]
    assert [hand_overs.summary(now).grace_seconds_needed for now in (10, 10 + RECENT_SECONDS)] == [40, 0]


def test_only_the_latest_are_kept():
    hand_overs = HandOvers()
    for number in range(KEPT + 1):
        hand_overs.hear(record(str(number), finished=True), now=0)

    assert [each.id for each in hand_overs.summary(0).latest] == [str(number) for number in range(1, KEPT + 1)]


def test_a_follower_is_told_of_the_latest_reset_of_the_others_of_its_kind():
    service, hour = service_with(), 3600 * 10**9
    follower, earlier, later = (Stream(service, port, fingerprint="model") for port in (1, 2, 3))
    strangers = Stream(service, 4, fingerprint="another"), Stream(service, 5, fingerprint="model", group="open")
    for stream in (follower, *strangers):
        stream.ask(since_reset=0)
    assert not follower.ask(follow_resets="model").HasField("since_reset")

    later.ask(since_reset=hour)
    earlier.ask(since_reset=3 * hour)

    assert round(follower.ask(follow_resets="model").since_reset / hour) == 1
    assert not follower.ask().HasField("since_reset")


def test_the_latest_reset_follows_later_resets_and_departures_without_a_look_at_every_member(monkeypatch):
    service, hour = service_with(), 3600 * 10**9
    streams = [Stream(service, port, fingerprint="model") for port in range(1, 101)]
    for hours, stream in enumerate(streams, 1):
        stream.ask(since_reset=hours * hour)

    def hours_told(stream):
        return stream.ask(follow_resets="model").since_reset / hour

    assert [hours_told(streams[0]), hours_told(streams[1])] == [2, 1]
    streams[0].close()
    assert hours_told(streams[1]) == 3

    looked_at, kind = set(), Member.kind.fget
    monkeypatch.setattr(Member, "kind", property(lambda member: looked_at.add(member) or kind(member)))
    streams[50].ask(since_reset=hour // 2)
    assert [hours_told(streams[1]), hours_told(streams[50]), len(looked_at)] == [0.5, 2, 2]


def test_the_oldest_reset_that_a_request_can_name_still_fits_in_an_answer():
    service = service_with()
    Stream(service, 1, fingerprint="model").ask(since_reset=2**64 - 1)

    assert Stream(service, 2).ask(follow_resets="model").since_reset == 2**63
