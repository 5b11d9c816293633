"""The directory as a sidecar sees it: `owners(keys)` and `report(changes)`, in arrays and not in messages.

A membership lasts as long as one stream, from `join` to `leave`. One thread joins and reports, and any thread may leave
or ask for owners. Any answer can also carry the pool's policy and hints, which go to the listener in order.

A metaserver that is behind gets no queries from here until it has caught up, and keeps its stream: a new one would have
to list the whole pool, which is the most work that a sidecar can give it.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from kvpool.protocol import deadlines
from kvpool.protocol.keys import Keys, Mask, distinct, unpack_keys
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.reports import DiskClaim, DiskReport, Hint, OwnerMasks, Report
from kvpool_common.api.status import MemberStatus
from kvpool_common.api.uses import MAX_LEVEL, pack_uses
from kvpool_common.auth.token import Token
from kvpool_common.process import steady_time
from kvpool_sidecar.counters import Stat, StatCounters
from kvpool_sidecar.directory.stream import DirectoryStream, StreamEnded
from kvpool_sidecar.directory.use_log import UseLog


class Peer(NamedTuple):
    address: str
    name: str
    stream: int  # tells a sidecar from its successor at the same address


class Owners(NamedTuple):
    masks: OwnerMasks
    roster: dict[int, Peer]  # by member number
    disks: OwnerMasks | None = None  # if any disk has one of the keys


class ReportAnswer(NamedTuple):
    owner_counts: bytes  # unchecked: a uint16 for each saved key
    more_hints: bool
    since_others_reset: int | None  # in nanoseconds


class DirectoryListener(Protocol):
    """Called on the stream's own thread."""

    def on_policy(self, name: str, owner_threshold: int) -> None: ...

    def on_hint(self, hint: Hint) -> None: ...

    def on_disk_refresh(self, keys: Keys) -> None: ...

    def on_stream_end(self) -> None: ...


class DirectoryClient:
    def __init__(self, token: Token, counters: StatCounters) -> None:
        self.roster: dict[int, Peer] = {}
        self.uses = UseLog()
        self._token, self._counters = token, counters
        self._stream: DirectoryStream | None = None  # once it has been answered
        self._decode_share: float | None = None
        self._sampling_level: int | None = None

    @property
    def joined(self) -> bool:
        """False also while the metaserver is away."""
        stream = self._stream
        return stream is not None and stream.seconds_waited < deadlines.DIRECTORY_ANSWER

    @property
    def decode_share(self) -> float | None:
        return self._decode_share if self.joined else None

    def has_current_token(self) -> bool:
        """A stream outlives its handshake, so it must be replaced when the token changes."""
        return self._stream is not None and self._token.is_still(self._stream.token)

    def join(self, metaserver: str, listener: DirectoryListener, *, group: str, status: MemberStatus) -> None:
        """Raises StreamEnded, ValueError or OSError if the metaserver is out of reach or refuses."""
        self._sampling_level = None
        self.uses.clear()
        stream = DirectoryStream(
            metaserver,
            self._token,
            on_answer=lambda answer: self._take_in(answer, listener),
            on_end=listener.on_stream_end,
        )
        hello = pb.Hello(address=status.address, group=group, takes_over=True, merges_rosters=True)
        try:
            stream.ask(pb.Request(hello=hello, status=status.model_dump_json()), timeout=deadlines.DIRECTORY_ANSWER)
        except StreamEnded:
            stream.close()
            raise
        self._stream = stream

    def leave(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def owners(self, keys: Keys) -> Owners | None:
        """Return None if the metaserver does not say in time."""
        stream = self._stream
        if not len(keys) or stream is None or stream.is_behind:
            return None
        if (answer := self._query(pb.Request(query=keys.tobytes()))) is None:
            return None
        packed, on_disks = answer.owner_masks, answer.disk_masks
        if not packed or len(packed) % (8 * len(keys)) or len(on_disks) not in (0, len(packed)):
            self._counters.add(Stat.METASERVER_PROTOCOL_ERRORS)
            return None
        masks = np.frombuffer(packed, np.uint64).reshape(len(keys), -1)
        return Owners(masks, self.roster, np.frombuffer(on_disks, np.uint64).reshape(masks.shape) if on_disks else None)

    def claim_for_disk(self, claim: DiskClaim) -> Mask | None:
        """Say which of them this sidecar is to write, or return None if the metaserver does not say in time."""
        stream = self._stream
        if stream is None or stream.is_behind:
            return None
        packed = pb.DiskClaim(keys=claim.keys.tobytes(), spare=claim.spare.tobytes(), keeps_for=claim.keeps_for)
        answer = self._query(pb.Request(disk_claim=packed))
        return None if answer is None else _mask(answer.disk_granted, claim.keys)

    def takers(self, fingerprint: str) -> list[Peer] | None:
        """Say that this sidecar is leaving, and return some that could take its blocks."""
        answer = self._query(pb.Request(leaving=pb.Leaving(fingerprint=fingerprint)))
        return None if answer is None else list(_peers(answer.takers).values())

    def held_by_those_staying(self, keys: Keys) -> Mask | None:
        answer = self._query(pb.Request(staying_query=keys.tobytes()))
        return None if answer is None else _mask(answer.held_by_staying, keys)

    def report(
        self,
        changes: Report | None,
        status: MemberStatus | None,
        *,
        disk: DiskReport | None,
        since_reset: int | None,
        follow_resets: str,
        on_late: Callable[[], None],
    ) -> ReportAnswer:
        """With neither changes nor status, this is a heartbeat. Raises StreamEnded if the membership is over."""
        stream = self._stream
        if stream is None:
            raise StreamEnded("this sidecar has left")
        request = pb.Request(
            report=_packed(changes) if changes else None,
            disk_report=pb.DiskReport(removed=disk.removed.tobytes(), added=disk.added.tobytes()) if disk else None,
            status=status.model_dump_json() if status else "",
            since_reset=since_reset,
            follow_resets=follow_resets,
            uses=self._sample(),
        )
        answer = stream.ask(request, timeout=deadlines.DIRECTORY_SILENCE, on_late=on_late)
        others = answer.since_reset if answer.HasField("since_reset") else None
        return ReportAnswer(answer.owner_counts, answer.more_hints, others)

    def _sample(self) -> pb.Uses | None:
        level = self._sampling_level
        uses = None if level is None else self.uses.take(level, now=steady_time())
        return pack_uses(uses, now=steady_time()) if uses else None

    def _query(self, request: pb.Request) -> pb.Answer | None:
        stream = self._stream
        try:
            return stream.ask(request, timeout=deadlines.DIRECTORY_QUERY) if stream else None
        except StreamEnded:
            return None

    def _take_in(self, answer: pb.Answer, listener: DirectoryListener) -> None:
        if answer.HasField("roster"):
            roster = dict(self.roster) if answer.roster.partial else {}  # a copy, since other threads read it
            for number in answer.roster.gone:
                roster.pop(number, None)
            self.roster = roster | _peers(answer.roster)
        if answer.HasField("takers"):
            self.roster = self.roster | _peers(answer.takers)  # so that their channels are kept
        if answer.HasField("pool_info"):
            info = answer.pool_info
            self._decode_share = info.decode_share if info.HasField("decode_share") else None
            listener.on_policy(info.policy, info.owner_threshold)
        if answer.HasField("sampling_level"):
            self._sampling_level = min(answer.sampling_level, MAX_LEVEL)
        for hint in answer.hints:
            listener.on_hint(Hint(hint.promote, distinct(unpack_keys(hint.keys)), hint.seen))
        for packed in answer.disk_refreshes:
            listener.on_disk_refresh(distinct(unpack_keys(packed)))


def _mask(packed: bytes, keys: Keys) -> Mask | None:
    return np.frombuffer(packed, np.uint8) != 0 if len(packed) == len(keys) else None


def _peers(roster: pb.Roster) -> dict[int, Peer]:
    return {member.number: Peer(member.address, member.name, member.stream) for member in roster.members}


def _packed(report: Report) -> pb.Report:
    return pb.Report(
        number=report.number,
        removed=report.removed.tobytes(),
        saved=report.saved.tobytes(),
        spare=report.spare.tobytes(),
        retained=report.retained.tobytes(),
        taken_over=report.taken_over.tobytes(),
    )
