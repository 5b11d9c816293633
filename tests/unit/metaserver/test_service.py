import grpc
import numpy as np
import pytest

from kvpool.protocol import deadlines
from kvpool_common.api.status import MemberStatus
from kvpool_common.policy import POLICIES
from kvpool_metaserver.directory.directory import Directory
from kvpool_metaserver.directory.groups import Group
from kvpool_metaserver.directory.members import Members
from tests.unit.metaserver.streams import Aborted, Stream, service_with
from tests.unit.nodes import keys


def test_the_policy_comes_with_the_first_answer_and_not_again():
    stream = Stream(service_with(), 1)

    assert (stream.first.pool_info.policy, stream.first.pool_info.owner_threshold) == ("two-class", 3)
    assert not stream.ask().HasField("pool_info")


def test_a_query_names_the_other_owners_and_brings_the_roster_once():
    service = service_with()
    first, second = Stream(service, 1), Stream(service, 2)
    first.save(1, 2)

    assert np.frombuffer(second.save(2).owner_counts, np.uint16).tolist() == [2]
    assert [member.name for member in second.ask(query=keys(1).tobytes()).roster.members] == ["pod-1", "pod-2"]
    assert not second.ask(query=keys(1).tobytes()).HasField("roster")
    assert second.owners(1, 2, 3) == [0b01, 0b01, 0]


def roster_of(stream):
    roster = stream.ask(query=keys(1).tobytes()).roster
    return roster.partial, {member.number: member.name for member in roster.members}, list(roster.gone)


def test_after_its_first_roster_a_member_is_told_only_what_has_changed():
    service = service_with()
    streams = [Stream(service, port) for port in range(1, 1001)]
    assert len(roster_of(streams[0])[1]) == 1000

    Stream(service, 1001)
    assert roster_of(streams[0]) == (True, {1000: "pod-1001"}, [])

    streams[5].close(), streams[7].close(), Stream(service, 1002)
    assert roster_of(streams[0]) == (True, {5: "pod-1002"}, [7])


def test_a_member_that_does_not_merge_rosters_gets_each_whole():
    service = service_with()
    asker, leaving = Stream(service, 1, merges=False), Stream(service, 2)
    roster_of(asker)

    Stream(service, 3), leaving.close()

    assert roster_of(asker) == (False, {0: "pod-1", 2: "pod-3"}, [])


def test_members_of_different_groups_do_not_see_each_others_blocks():
    service = service_with()
    gated, alone = Stream(service, 1), Stream(service, 2, group="alone")
    gated.save(1)

    assert alone.owners(1) == [0]
    assert np.frombuffer(alone.save(1).owner_counts, np.uint16).tolist() == [1]


def test_a_membership_ends_with_its_stream():
    service = service_with()
    leaving, staying = Stream(service, 1), Stream(service, 2)
    leaving.save(1)

    leaving.close()

    assert staying.owners(1) == [0]
    assert [status.name for status in service.statuses()] == ["pod-2"]


def test_a_new_stream_from_the_same_address_replaces_the_old_one():
    service = service_with()
    old = Stream(service, 1)
    old.save(1)

    new = Stream(service, 1)

    assert not old.is_open
    assert new.owners(1) == [0]
    assert old.ask() is None


def test_the_earlier_keeper_hears_of_a_later_save_under_its_own_keys():
    service = service_with("keeper")
    earlier, later = Stream(service, 1), Stream(service, 2)
    earlier.save(1), later.save(1)

    [hint] = earlier.ask().hints

    assert (hint.promote, hint.keys, hint.seen) == (False, keys(1).tobytes(), 1)


def test_a_member_hears_when_the_decode_share_of_its_fingerprint_changes():
    service = service_with("keeper")
    prefill = Stream(service, 1, role="prefill", fingerprint="a", capacity_blocks=10)
    others = [
        Stream(service, port, role="decode", fingerprint=f, capacity_blocks=30) for port, f in ((2, "a"), (3, "b"))
    ]

    assert prefill.ask().pool_info.decode_share == 0.75
    assert others[1].first.pool_info.decode_share == 1


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda service: Stream(service, 1, host="0.0.0.0"), "--advertise"),
        (lambda service: Stream(service, 1).save(1, number=2), "new stream"),
        (lambda service: Stream(service, 1).ask(query=b"short"), "16 bytes"),
        (lambda service: Stream(service, 1).ask(status="[]"), "malformed"),
        (lambda service: Stream(service, 1).ask(status=f'{{"capacityBlocks": {10**400}}}'), "malformed"),
    ],
)
def test_a_bad_request_ends_the_membership_and_says_why(mistake, cause):
    service = service_with()

    with pytest.raises(Aborted, match=cause) as aborted:
        mistake(service)

    assert aborted.value.args[0] == grpc.StatusCode.INVALID_ARGUMENT
    assert service.statuses() == []


def test_a_silent_member_is_hidden_until_it_is_heard_and_at_last_hung_up_on():
    members, hung_up = Members(Directory(POLICIES["lru"])), []
    member = members.join("a:1", Group(""), MemberStatus(), now=0, hang_up=lambda: hung_up.append(True))

    members.expire(deadlines.HIDE_MEMBER + 1)
    assert (members.visible(), hung_up, members.roster.changes_since(1).gone) == ([], [], [0])

    members.hear(member, None, now=100)
    assert (members.visible(), members.roster.changes_since(2).members) == ([member], [member.entry])

    members.expire(100 + deadlines.FORGET_MEMBER + 1)
    assert (members.visible(), hung_up) == ([], [True])
