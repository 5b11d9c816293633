"""Answer the sidecars' requests, all that are waiting in one batch.

A membership is its stream: it begins with the first request, and ends when the stream does, for whatever reason. A
batch is answered whole under one lock, so an answer's owners and its roster agree.

A batch takes on a bounded amount of work, so that every stream gets its turn however high the load. Reports beyond that
wait for a later batch, which slows their senders. Queries beyond it are shed: they are told that nobody has the blocks.
"""

import functools
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import grpc
import numpy as np
from pydantic import ValidationError

from kvpool.protocol import deadlines
from kvpool.protocol.keys import NO_KEYS, Keys, distinct, unpack_keys
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.reports import DiskClaim, DiskReport, Report
from kvpool_common.api.status import MemberStatus
from kvpool_common.api.uses import unpack_uses
from kvpool_common.policy.base import Policy
from kvpool_metaserver.directory.directory import Directory, RedundancyCounts
from kvpool_metaserver.directory.groups import Group
from kvpool_metaserver.directory.hand_overs import HandOverSummary
from kvpool_metaserver.directory.members import Kind, Member, Members
from kvpool_metaserver.directory.ownership import DirectoryFull
from kvpool_metaserver.sizer import Pools, Sizer
from kvpool_metaserver.sizing.backlog import MemberClock

MAX_STATUS_BYTES = 1 << 16
UPKEEP_SECONDS = 0.25

# Keys in one batch. Each is some tens of milliseconds of work.
REPORTED_KEYS = 1 << 16
QUERIED_KEYS = 1 << 18

_HINTED_KEYS_PER_ANSWER = 1 << 14
_NO_REPORT = Report(0)
_OLDEST_RESET = 1 << 63  # in nanoseconds. An older one could outgrow its field in an answer.


class Stream(Protocol):
    caller: Address

    @property
    def is_open(self) -> bool: ...

    def answer(self, answer: pb.Answer) -> None: ...

    def end(self, code: grpc.StatusCode, details: str) -> None:
        """In place of an answer."""

    def hang_up(self) -> None:
        """At any time."""


Arrival = tuple[Stream, pb.Request | None]  # None if the stream has ended


@dataclass(slots=True)
class _Membership:
    """With what the stream has been told, so that only changes are sent."""

    stream: Stream
    member: Member
    merges_rosters: bool
    told_pool_info: tuple[float | None] | None = None
    told_roster: int = 0
    told_sampling_level: int | None = None
    clock: MemberClock = field(default_factory=MemberClock)


@dataclass(slots=True)
class _Call:
    membership: _Membership
    member: Member
    request: pb.Request
    report: Report
    query: Keys
    staying_query: Keys
    answer: pb.Answer
    disk_report: DiskReport | None = None
    disk_claim: DiskClaim | None = None

    @property
    def changed_keys(self) -> int:
        """Of a call that changes the directory, and so takes its turn among the reports."""
        parts = [*self.report[1:], *(self.disk_report or ()), *(self.disk_claim or ())[:1]]
        return sum(map(len, parts))


class DirectoryService:
    def __init__(self, *, policy: Policy, owner_threshold: int, clock: Callable[[], float]) -> None:
        self._lock = threading.Lock()
        self._directory = Directory(policy)
        self._members = Members(self._directory)
        self._owner_threshold, self._clock = owner_threshold, clock
        self._memberships: dict[Stream, _Membership] = {}
        self._reporting: deque[_Call] = deque()  # oldest first
        self._sweeping = False
        self._kept_up_at = clock()
        self.shed_queries = 0
        self.sizer = Sizer(self._pools, clock)

    @property
    def has_work(self) -> bool:
        """Even if nothing arrives."""
        return self._sweeping or bool(self._reporting)

    def serve(self, arrivals: Iterable[Arrival]) -> None:
        """Call this every `UPKEEP_SECONDS` at least, and at once while there is work."""
        with self._lock:
            now = self._clock()
            calls = self._take_in(arrivals, now)
            if reporting := self._next_reports():
                self._apply_reports([call for call in reporting if call.report is not _NO_REPORT])
                for call in reporting:
                    self._apply_disk_changes(call)
            calls = [call for call in calls + reporting if not call.member.gone]
            if asking := [call for call in calls if len(call.query)]:
                self._answer_queries(asking)
            for call in calls:
                self._finish(call, now)
            self._keep_up(now)

    @property
    def policy(self) -> str:
        return self._directory.policy.name

    def redundancy(self) -> RedundancyCounts:
        with self._lock:
            return self._directory.redundancy()

    def statuses(self) -> list[MemberStatus]:
        """Of the visible members, by name."""
        with self._lock:
            return sorted((member.status for member in self._members.visible()), key=lambda status: status.name)

    def hand_overs(self) -> HandOverSummary:
        with self._lock:
            return self._members.hand_overs.summary(self._clock())

    def _pools(self) -> Pools:
        members: defaultdict[Kind, list[MemberStatus]] = defaultdict(list)
        with self._lock:
            for member in self._members.visible():
                if member.status.fingerprint and member.status.capacity_blocks and not member.going:
                    members[member.kind].append(member.status)
            redundancy = self._directory.redundancy().average
        return Pools(self.policy, redundancy, members)

    def _take_in(self, arrivals: Iterable[Arrival], now: float) -> list[_Call]:
        """Queue the calls that have a report, and return the others."""
        calls = []
        for stream, request in arrivals:
            if request is None or not stream.is_open:
                self._leave(stream)
                continue
            try:
                call = self._read(stream, request, now)
            except (ValueError, DirectoryFull) as error:
                self._refuse(stream, error)
                continue
            if call.report is _NO_REPORT and not call.changed_keys:
                calls.append(call)
            else:
                self._reporting.append(call)
        return calls

    def _read(self, stream: Stream, request: pb.Request, now: float) -> _Call:
        status = _read_status(text) if (text := request.status) else None
        membership = self._memberships.get(stream) or self._admit(stream, request.hello, status or MemberStatus(), now)
        member, group = membership.member, membership.member.group
        self._members.hear(member, status, now=now)
        if request.HasField("since_reset"):
            self._members.note_reset(member, now - min(request.since_reset, _OLDEST_RESET) / 1e9)
            self.sizer.note_reset(member.kind, member.reset_at)
        if request.HasField("uses"):
            uses = membership.clock.translate(unpack_uses(request.uses), sent_at=request.uses.sent_at, now=now)
            self.sizer.add(member.kind, uses)
        report = _read_report(request.report, group) if request.HasField("report") else _NO_REPORT
        query, staying_query = _read_keys(request.query, group), _read_keys(request.staying_query, group)
        call = _Call(membership, member, request, report, query, staying_query, pb.Answer())
        if request.HasField("disk_report"):
            call.disk_report = _read_disk_report(request.disk_report, group)
        if request.HasField("disk_claim"):
            call.disk_claim = _read_disk_claim(request.disk_claim, group)
        return call

    def _admit(self, stream: Stream, hello: pb.Hello, status: MemberStatus, now: float) -> _Membership:
        address = Address.parse(hello.address)
        if address.is_wildcard or (address.is_loopback and not stream.caller.is_loopback):
            raise ValueError(f"Peers cannot reach this sidecar at {address}. Set --advertise to its own IP address.")
        hang_up = functools.partial(self._hang_up, stream)
        member = self._members.join(str(address), Group(hello.group), status, now=now, hang_up=hang_up)
        member.takes_over = hello.takes_over
        if status.classes.retained.blocks or status.classes.reclaimable.blocks or status.disk.blocks:
            self.sizer.note_unseen_blocks()
        membership = self._memberships[stream] = _Membership(stream, member, hello.merges_rosters)
        return membership

    def _leave(self, stream: Stream) -> None:
        if membership := self._memberships.pop(stream, None):
            self._members.leave(membership.member, "left")

    def _hang_up(self, stream: Stream) -> None:
        stream.hang_up()
        self._leave(stream)

    def _refuse(self, stream: Stream, error: ValueError | DirectoryFull) -> None:
        is_full = isinstance(error, DirectoryFull)
        stream.end(grpc.StatusCode.RESOURCE_EXHAUSTED if is_full else grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._leave(stream)

    def _next_reports(self) -> list[_Call]:
        calls, room = [], REPORTED_KEYS
        while self._reporting and room > 0:
            call = self._reporting.popleft()
            if not call.member.gone:
                calls.append(call)
                room -= call.changed_keys
        return calls

    def _apply_reports(self, calls: list[_Call]) -> None:
        """Together if they can be, and else each half in its turn."""
        if not calls:
            return
        members, reports = [call.member.number for call in calls], [call.report for call in calls]
        if len(calls) == 1:
            try:
                calls[0].answer.owner_counts = self._directory.apply(members[0], reports[0]).tobytes()
            except (ValueError, DirectoryFull) as error:
                self._refuse(calls[0].membership.stream, error)
        elif (results := self._directory.apply_together(members, reports)) is None:
            self._apply_reports(calls[: len(calls) // 2])
            self._apply_reports(calls[len(calls) // 2 :])
        else:
            for call, counts in zip(calls, results, strict=True):
                call.answer.owner_counts = counts.tobytes()

    def _apply_disk_changes(self, call: _Call) -> None:
        try:
            if call.disk_report and not call.member.gone:
                self._directory.disks.apply(call.member.number, call.disk_report)
            if call.disk_claim and not call.member.gone:
                call.answer.disk_granted = self._directory.claim_for_disk(call.member.number, call.disk_claim).tobytes()
        except DirectoryFull as error:
            self._refuse(call.membership.stream, error)

    def _answer_queries(self, calls: list[_Call]) -> None:
        excess = sum(len(call.query) for call in calls) - QUERIED_KEYS
        while excess > 0:
            shed = calls.pop(random.randrange(len(calls)))  # by chance, or the same members would always lose
            shed.answer.owner_masks = bytes(8 * len(shed.query))
            excess -= len(shed.query)
            self.shed_queries += 1
        askers, queries = [call.member.number for call in calls], [call.query for call in calls]
        results = self._directory.owners_together(askers, queries)
        if self._directory.disks.exist:
            for call, masks in zip(calls, self._directory.owners_together(askers, queries, on_disk=True), strict=True):
                call.answer.disk_masks = masks.tobytes() if masks.any() else b""
        roster = self._members.roster
        for call, masks in zip(calls, results, strict=True):
            call.answer.owner_masks = masks.tobytes()
            membership = call.membership
            if (told := membership.told_roster) != roster.version:
                is_enough = told and membership.merges_rosters
                call.answer.roster.CopyFrom(roster.changes_since(told) if is_enough else roster.whole())
                membership.told_roster = roster.version

    def _finish(self, call: _Call, now: float) -> None:
        membership, member, request, answer = call.membership, call.member, call.request, call.answer
        if request.HasField("leaving"):
            self._members.note_going(member)
            takers = self._members.takers(member, request.leaving.fingerprint)
            answer.takers.CopyFrom(pb.Roster(members=[taker.entry for taker in takers]))
        if len(call.staying_query):
            answer.held_by_staying = self._directory.held_by_those_staying(call.staying_query).tobytes()
        if request.follow_resets and (at := self._members.latest_reset(member, request.follow_resets)) is not None:
            answer.since_reset = int((now - at) * 1e9)
        share = self._members.decode_share(member)
        if membership.told_pool_info != (share,):
            membership.told_pool_info = (share,)
            info = pb.PoolInfo(policy=self.policy, owner_threshold=self._owner_threshold, decode_share=share)
            answer.pool_info.CopyFrom(info)
        if member.status.fingerprint and membership.told_sampling_level != (level := self.sizer.level(member.kind)):
            answer.sampling_level = membership.told_sampling_level = level
        member.hints.extend(self._directory.take_hints(member.number))
        if member.hints:
            _add_hints(member, answer)
        for keys in self._directory.disks.take_refreshes(member.number):
            answer.disk_refreshes.append(member.group.translate(keys).tobytes())
        membership.stream.answer(answer)

    def _keep_up(self, now: float) -> None:
        if (elapsed := now - self._kept_up_at) >= UPKEEP_SECONDS:
            self._kept_up_at = now
            if elapsed > deadlines.MEMBER_HEARTBEAT:
                self._members.excuse(elapsed - deadlines.MEMBER_HEARTBEAT, now=now)
            for call in self._reporting:  # it is they who wait
                call.member.heard_at = now
            self._members.expire(now)
        self._sweeping = self._directory.sweep()


def _add_hints(member: Member, answer: pb.Answer) -> None:
    room = _HINTED_KEYS_PER_ANSWER
    while member.hints and room > 0:
        hint = member.hints.popleft()
        answer.hints.add(promote=hint.promote, keys=member.group.translate(hint.keys).tobytes(), seen=hint.seen)
        room -= len(hint.keys)
    answer.more_hints = bool(member.hints)


def _read_keys(packed: bytes, group: Group) -> Keys:
    return group.translate(unpack_keys(packed)) if packed else NO_KEYS


def _read_report(report: pb.Report, group: Group) -> Report:
    fields = report.removed, report.saved, report.spare, report.retained, report.taken_over
    return Report(report.number, *[_read_keys(packed, group) for packed in fields])


def _read_disk_report(report: pb.DiskReport, group: Group) -> DiskReport:
    return DiskReport(_read_keys(report.removed, group), _read_keys(report.added, group))


def _read_disk_claim(claim: pb.DiskClaim, group: Group) -> DiskClaim:
    keys, spare = _read_keys(claim.keys, group), np.frombuffer(claim.spare, np.uint8) != 0
    if len(keys) != len(spare) or distinct(keys) is not keys:
        raise ValueError("A claim names distinct blocks, and says of each whether it is a spare.")
    return DiskClaim(keys, spare, claim.keeps_for)


def _read_status(text: str) -> MemberStatus:
    if len(text) > MAX_STATUS_BYTES:
        raise ValueError(f"A status has {len(text)} bytes and the limit is {MAX_STATUS_BYTES}.")
    try:
        status = MemberStatus.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(f"A status is malformed: {error.errors()[0]['msg']}") from error
    if not 0 <= status.capacity_blocks < 1 << 63:  # the policies work with it, on the thread that serves all members
        raise ValueError("A status is malformed: its capacity is out of range.")
    return status
