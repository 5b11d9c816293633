"""The directory's gRPC service: one stream, and one thread, for each sidecar.

A membership is its stream: it begins with the first request, and ends when the stream does, for whatever reason. Each
request is answered whole under one lock, so an answer's owners and its roster agree.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import grpc
from pydantic import ValidationError

from kvpool.protocol.keys import NO_KEYS, unpack_keys
from kvpool_common.address import Address
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryServicer
from kvpool_common.api.reports import Report
from kvpool_common.api.status import MemberStatus
from kvpool_common.auth.proofs import CHALLENGE, PROOF, Proofs, check_opening, new_nonce, require_bearer
from kvpool_common.auth.token import NotAllowed, Token
from kvpool_common.policy.base import Policy
from kvpool_common.serving.rpc import caller_of
from kvpool_metaserver.directory.directory import Directory, RedundancyCounts
from kvpool_metaserver.directory.groups import Group
from kvpool_metaserver.directory.hand_overs import HandOverSummary
from kvpool_metaserver.directory.members import Member, Members
from kvpool_metaserver.directory.ownership import DirectoryFull

MAX_STATUS_BYTES = 1 << 16

_HINTED_KEYS_PER_ANSWER = 1 << 14
_UPKEEP_SECONDS = 0.25


@dataclass
class _Told:
    """What a stream has been told, so that only changes are sent."""

    pool_info: tuple[float | None] | None = None
    roster: int = -1


class DirectoryService(DirectoryServicer):
    def __init__(self, *, policy: Policy, owner_threshold: int, token: Token, address: Address) -> None:
        self._lock = threading.Lock()
        self._directory = Directory(policy)
        self._members = Members(self._directory)
        self._owner_threshold, self._token, self._address = owner_threshold, token, address
        self._streams: dict[str, set[grpc.ServicerContext]] = {}  # by the token that each was opened with

    def Join(self, request_iterator: Iterator[pb.Request], context: grpc.ServicerContext) -> Iterator[pb.Answer]:
        headers, challenge = dict(context.invocation_metadata()), new_nonce()
        try:  # once more, to know which token the stream stands on
            token = self._token.required(self._address)
            check_opening(headers, token)
        except NotAllowed as error:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        with self._lock:
            alike = self._streams.setdefault(token, set())
            alike.add(context)
        member, told, proofs = None, _Told(), Proofs.of_caller(headers, token)
        try:
            context.send_initial_metadata(((CHALLENGE, challenge), (PROOF, proofs.over(b"join", challenge.encode()))))
            for request in request_iterator:
                if member is None and not proofs.matches(request.hello.proof, b"hello", challenge.encode()):
                    require_bearer(headers, token)
                status = _read_status(request.status) if request.status else None
                with self._lock:
                    member = member or self._admit(request.hello, status or MemberStatus(), context)
                    if member.gone:
                        return
                    self._members.hear(member, status, now=time.monotonic())
                    answer = self._answer(member, request, told)
                yield answer
        except NotAllowed as error:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])
        except DirectoryFull as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        finally:
            with self._lock:
                alike.discard(context)
                if member:
                    self._members.leave(member, "left")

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
            return self._members.hand_overs.summary(time.monotonic())

    def keep_up(self) -> None:
        while True:
            self._end_streams_of_old_tokens()
            with self._lock:
                self._members.expire(time.monotonic())
                sweeping = self._directory.sweep()
            time.sleep(0.0001 if sweeping else _UPKEEP_SECONDS)

    def _end_streams_of_old_tokens(self) -> None:
        for token in list(self._streams):
            if not self._token.is_still(token):
                with self._lock:
                    for context in self._streams.pop(token):
                        context.cancel()

    def _admit(self, hello: pb.Hello, status: MemberStatus, context: grpc.ServicerContext) -> Member:
        address = Address.parse(hello.address)
        caller = caller_of(context)
        if address.is_wildcard or (address.is_loopback and not caller.is_loopback):
            raise ValueError(f"Peers cannot reach this sidecar at {address}. Set --advertise to its own IP address.")
        member = self._members.join(
            str(address), Group(hello.group), status, now=time.monotonic(), hang_up=context.cancel
        )
        member.takes_over = hello.takes_over
        return member

    def _answer(self, member: Member, request: pb.Request, told: _Told) -> pb.Answer:
        answer = pb.Answer()
        if request.HasField("report"):
            report = _read_report(request.report, member.group)
            answer.owner_counts = self._directory.apply(member.number, report).tobytes()
        if query := request.query:
            keys = member.group.translate(unpack_keys(query))
            answer.owner_masks = self._directory.owners(keys, asker=member.number).tobytes()
            if told.roster != self._members.version:
                told.roster = self._members.version
                answer.roster.CopyFrom(_roster(self._members.visible()))
        if request.HasField("leaving"):
            self._members.note_going(member)
            answer.takers.CopyFrom(_roster(self._members.takers(member, request.leaving.fingerprint)))
        if query := request.staying_query:
            keys = member.group.translate(unpack_keys(query))
            answer.held_by_staying = self._directory.held_by_those_staying(keys).tobytes()
        self._pass_resets_on(member, request, answer)
        share = self._members.decode_share(member)
        if told.pool_info != (share,):
            told.pool_info = (share,)
            answer.pool_info.CopyFrom(
                pb.PoolInfo(
                    policy=self._directory.policy.name, owner_threshold=self._owner_threshold, decode_share=share
                )
            )
        self._add_hints(member, answer)
        return answer

    def _pass_resets_on(self, member: Member, request: pb.Request, answer: pb.Answer) -> None:
        if request.HasField("since_reset"):
            member.reset_at = member.heard_at - request.since_reset / 1e9
        if request.follow_resets and (at := self._members.latest_reset(member, request.follow_resets)) is not None:
            answer.since_reset = int((member.heard_at - at) * 1e9)

    def _add_hints(self, member: Member, answer: pb.Answer) -> None:
        member.hints.extend(self._directory.take_hints(member.number))
        room = _HINTED_KEYS_PER_ANSWER
        while member.hints and room > 0:
            hint = member.hints.popleft()
            answer.hints.add(promote=hint.promote, keys=member.group.translate(hint.keys).tobytes(), seen=hint.seen)
            room -= len(hint.keys)
        answer.more_hints = bool(member.hints)


def _roster(members: Iterable[Member]) -> pb.Roster:
    return pb.Roster(
        members=[pb.Member(number=m.number, address=m.address, name=m.status.name, stream=m.stream) for m in members]
    )


def _read_report(report: pb.Report, group: Group) -> Report:
    fields = report.removed, report.saved, report.spare, report.retained, report.taken_over
    return Report(report.number, *(group.translate(unpack_keys(packed)) if packed else NO_KEYS for packed in fields))


def _read_status(text: str) -> MemberStatus:
    if len(text) > MAX_STATUS_BYTES:
        raise ValueError(f"A status has {len(text)} bytes and the limit is {MAX_STATUS_BYTES}.")
    try:
        return MemberStatus.model_validate_json(text)
    except ValidationError as error:
        raise ValueError(f"A status is malformed: {error.errors()[0]['msg']}") from error
