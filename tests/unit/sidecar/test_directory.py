"""The reporter and the directory's client, on streams that the test answers."""

import queue
import threading

import numpy as np
import pytest

from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.status import MemberStatus
from kvpool_common.auth.token import Token
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory import back_off, client, reporter
from kvpool_sidecar.directory.client import DirectoryClient, Peer
from kvpool_sidecar.directory.reporter import Reporter
from kvpool_sidecar.directory.stream import StreamEnded
from kvpool_sidecar.disk.store import DiskStore
from tests.unit.nodes import keys
from tests.unit.sidecar.pools import PATIENCE, Inbox, SmallPool


class Member:
    """A sidecar's side of the directory. Its every request, other than a query, waits for the test's answer."""

    def __init__(self):
        self.pool, self.counters, self.group = SmallPool(), StatCounters(), "gated"
        self.requests, self.answers, self.addresses, self.query_answer = Inbox(), Inbox(), [], None
        self.seconds_waited, self.is_behind = 0, False
        self.directory = DirectoryClient(Token(None), self.counters)
        self.reporter = Reporter(
            self.pool,
            self.directory,
            self.counters,
            disk=DiskStore(self.pool),
            status=MemberStatus,
            group=lambda: self.group,
            fingerprint=str,
        )

    def open_stream(self, address, token, *, on_answer, on_end):
        self.addresses.append(address)
        self.token, self._on_answer = token.to_offer(), on_answer
        return self

    def ask(self, request, *, timeout, on_late=None):
        self.on_late = on_late
        if request.query:
            answer = self.query_answer
        else:
            self.requests(request)
            answer = self.answers.next()
        if answer is None:
            raise StreamEnded("the test ended it")
        self._on_answer(answer)
        return answer

    def close(self):
        pass

    def answer(self, **fields):
        """Answer the request that is waiting, and return the next."""
        self.answers(pb.Answer(**fields))
        return self.requests.next()


@pytest.fixture
def member(monkeypatch):
    member = Member()
    member.pool.save(1)
    monkeypatch.setattr(client, "DirectoryStream", member.open_stream)
    for name in ("MERGE_SECONDS", "_STATUS_SECONDS", "deadlines.MEMBER_HEARTBEAT"):
        monkeypatch.setattr(f"{reporter.__name__}.{name}", 0)
    monkeypatch.setattr(back_off, "FIRST_SECONDS", 0)
    running = threading.Thread(target=member.reporter.run, args=(["first", "second"],), daemon=True)
    running.start()
    assert member.requests.next().hello.group == "gated"
    assert member.answer().report.retained == keys(1).tobytes()
    yield member
    member.reporter.leave()
    member.answers(None)
    running.join(PATIENCE)
    assert not running.is_alive()


def counts(*values):
    return np.array(values, np.uint16).tobytes()


def test_a_save_is_reported_and_its_owner_count_applied(member):
    member.pool.save(2, 3)

    assert member.answer().report.saved == keys(2, 3).tobytes()
    member.answer(owner_counts=counts(1, 3))

    assert (member.pool.usage().retained, member.pool.usage().reclaimable) == (2, 1)


def test_misaligned_counts_are_counted_and_the_stream_goes_on(member):
    member.pool.save(2, 3)
    member.answer()

    assert not member.answer(owner_counts=counts(3)).HasField("hello")

    assert (member.pool.usage().reclaimable, member.counters[Stat.METASERVER_PROTOCOL_ERRORS]) == (0, 1)


@pytest.mark.parametrize(
    ("sent", "adopted", "spares"), [("keeper", "keeper", 1), ("of-a-later-release", "two-class", 0)]
)
def test_the_policy_is_adopted_before_the_hints_of_the_same_answer(member, sent, adopted, spares):
    hint = pb.Hint(promote=False, keys=keys(1).tobytes(), seen=1)

    member.answer(pool_info=pb.PoolInfo(policy=sent, owner_threshold=3, decode_share=0.5), hints=[hint])

    assert (member.pool.policy.name, member.pool.usage().reclaimable) == (adopted, spares)
    assert member.directory.decode_share == 0.5


def test_a_flush_ends_only_after_the_report_of_all_that_came_before_it_and_the_last_hint(member):
    flushed = Inbox()
    member.pool.save(2)
    assert member.reporter.flush(flushed)

    assert member.answer().report.saved == keys(2).tobytes()
    member.answer(owner_counts=counts(1), more_hints=True)
    assert flushed.empty()
    member.answer()

    assert flushed.next() is True


def test_a_flush_waits_for_every_part_of_a_long_report(member, monkeypatch):
    monkeypatch.setattr("kvpool_sidecar.cache.reports.REPORT_KEYS", 1)
    flushed = Inbox()
    member.pool.save(2, 3)
    member.reporter.flush(flushed)
    member.answer()

    assert member.answer(owner_counts=counts(1)).report.saved == keys(3).tobytes()

    assert flushed.empty()


def test_a_late_answer_fails_the_flushes_that_wait_and_ends_no_later_one(member):
    earlier, later = Inbox(), Inbox()
    member.reporter.flush(earlier)
    member.answer()

    member.on_late()
    assert earlier.next() is False
    member.reporter.flush(later)
    assert not member.answer().HasField("hello")

    assert later.empty()
    member.answer()
    assert later.next() is True


def test_after_a_broken_stream_the_next_metaserver_gets_the_whole_pool(member):
    flushed = Inbox()
    member.reporter.flush(flushed)

    member.answers(None)

    assert member.requests.next().HasField("hello")
    assert (member.addresses, flushed.next(), member.directory.joined) == (["first", "second"], False, False)
    report = member.answer().report
    assert (report.number, report.retained) == (1, keys(1).tobytes())


def test_a_sidecar_backs_off_after_a_broken_stream_until_it_has_blocks_to_hand_over(member, monkeypatch):
    resting = Inbox()
    monkeypatch.setattr(back_off.BackOff, "after_failure", lambda self, now: resting(now) or 10 * PATIENCE)
    member.answers(None)
    resting.next()
    with pytest.raises(queue.Empty):
        member.requests.get(timeout=0.4)

    member.pool.begin_leaving()

    assert member.requests.next().HasField("hello")


@pytest.mark.parametrize(
    "change",
    [
        lambda member: member.pool.carve(),
        lambda member: setattr(member, "group", "alone"),
        lambda member: setattr(member, "token", "replaced"),
    ],
)
def test_a_new_carving_group_or_token_joins_anew(member, change):
    change(member)

    hello = member.answer()

    assert (hello.HasField("hello"), hello.hello.group) == (True, member.group)


def test_owners_come_with_the_roster_and_a_bad_answer_or_none_means_unknown(member):
    roster = pb.Roster(members=[pb.Member(number=1, address="b:1", name="b", stream=7)])
    member.query_answer = pb.Answer(owner_masks=np.array([2, 0], np.uint64).tobytes(), roster=roster)
    owners = member.directory.owners(keys(1, 2))
    assert (owners.masks.tolist(), owners.roster) == ([[2], [0]], {1: Peer("b:1", "b", 7)})

    assert member.directory.owners(keys(1, 2, 3)) is None
    member.query_answer = None
    assert member.directory.owners(keys(1)) is None
    assert member.counters[Stat.METASERVER_PROTOCOL_ERRORS] == 1


def test_a_partial_roster_changes_the_last_one_and_a_whole_one_replaces_it(member):
    def roster_after(*numbers, **fields):
        members = [pb.Member(number=number, stream=number) for number in numbers]
        member.query_answer = pb.Answer(owner_masks=bytes(8), roster=pb.Roster(members=members, **fields))
        return member.directory.owners(keys(1)).roster

    rosters = roster_after(1, 2), roster_after(3, partial=True, gone=[1, 9]), roster_after(4)

    assert [sorted(roster) for roster in rosters] == [[1, 2], [2, 3], [4]]


def test_a_metaserver_that_is_behind_gets_no_query(member):
    member.query_answer = pb.Answer(owner_masks=bytes(8))
    assert member.directory.owners(keys(1))

    member.is_behind = True

    assert (member.directory.owners(keys(1)), member.directory.joined) == (None, True)
