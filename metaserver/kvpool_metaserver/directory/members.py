"""The sidecars behind the directory's member numbers. The caller passes the time, and a way to hang up.

A member that falls silent is hidden, and later forgotten.
"""

import heapq
import logging
import math
import random
import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpool.protocol import deadlines
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.reports import Hint
from kvpool_common.api.status import MemberStatus
from kvpool_metaserver.directory.directory import Directory
from kvpool_metaserver.directory.groups import Group
from kvpool_metaserver.directory.hand_overs import HandOvers
from kvpool_metaserver.directory.roster import Roster

# A leaving sidecar calls each of its takers, so it is told of the best few alone.
_TAKERS_WITH_ENGINE, _TAKERS_WITHOUT = 12, 4
_MOST_KINDS = 1024

Kind = tuple[str, str]  # a group and a fingerprint


@dataclass(eq=False)
class Member:
    number: int
    address: str
    group: Group
    status: MemberStatus
    heard_at: float
    hang_up: Callable[[], object]
    stream: int = field(default_factory=lambda: secrets.randbits(64))
    hints: deque[Hint] = field(default_factory=deque)  # taken from the directory, and not yet sent
    reset_at: float = -math.inf
    takes_over: bool = False
    going: bool = False  # it is handing its blocks over
    hidden: bool = False
    gone: bool = False

    @property
    def kind(self) -> Kind:
        """Members of one kind share blocks."""
        return self.group.name, self.status.fingerprint

    @property
    def entry(self) -> pb.Member:
        return pb.Member(number=self.number, address=self.address, name=self.status.name, stream=self.stream)


class Members:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._by_address: dict[str, Member] = {}
        # These two are worked out when they are needed, and kept until the members change.
        self._shares: dict[Kind, float | None] | None = None
        self._last_reset: dict[Kind, list[Member]] = {}  # the latest two, since one may be who asks
        self._resets_of_departed: dict[Kind, float] = {}  # their disks' blocks may yet be adopted. Oldest first.
        self.hand_overs = HandOvers()
        self.roster = Roster()

    def visible(self) -> list[Member]:
        return [member for member in self._by_address.values() if not member.hidden]

    def join(
        self, address: str, group: Group, status: MemberStatus, *, now: float, hang_up: Callable[[], object]
    ) -> Member:
        if earlier := self._by_address.get(address):
            self._dismiss(earlier, "joins again")
        member = self._by_address[address] = Member(self._directory.join(), address, group, status, now, hang_up)
        self.roster.add(member.entry)
        self._changed(member, "joined")
        return member

    def hear(self, member: Member, status: MemberStatus | None, *, now: float) -> None:
        member.heard_at = now
        if status is not None:
            if _side(status) != _side(member.status):
                self._shares, self._last_reset = None, {}
            member.status = status
            is_well = not status.disk.held_back and "disk" not in status.notices
            self._directory.disks.note_can_write(member.number, status.disk.capacity_blocks > 0 and is_well)
            if status.hand_over:
                self.note_going(member)
                self.hand_overs.hear(status.hand_over, now=now)
        if member.hidden:
            member.hidden = False
            self._directory.show(member.number)
            self.roster.add(member.entry)
            self._changed(member, "is heard again")

    def excuse(self, seconds: float, *, now: float) -> None:
        """The metaserver itself has not listened for this long, so that is nobody's silence."""
        for member in self._by_address.values():
            member.heard_at = min(member.heard_at + seconds, now)

    def note_going(self, member: Member) -> None:
        if not member.going:
            member.going = True
            self._directory.note_going(member.number)
            self._changed(member, "is leaving")

    def takers(self, giver: Member, fingerprint: str) -> list[Member]:
        """Return those with the most room first. One whose engine has not attached has no fingerprint yet."""
        able = [m for m in self.visible() if m.takes_over and not m.going and m.group.name == giver.group.name]
        random.shuffle(able)  # so that pods which leave together do not all choose the same
        alike = [member for member in able if member.status.fingerprint == fingerprint]
        alike.sort(key=lambda member: (-member.status.free_blocks, -member.status.classes.reclaimable.blocks))
        new = [member for member in able if not member.status.fingerprint]
        new.sort(key=lambda member: member.status.capacity_blocks - member.status.free_blocks)
        return alike[:_TAKERS_WITH_ENGINE] + new[:_TAKERS_WITHOUT] if fingerprint else []

    def note_reset(self, member: Member, at: float) -> None:
        """Each report repeats this, and its time wavers with the report's delay. Too late is the safe side."""
        member.reset_at = max(at, member.reset_at)
        if (latest := self._last_reset.get(member.kind)) is not None and member not in latest:
            latest[:] = _latest_two([*latest, member])

    def latest_reset(self, asker: Member, fingerprint: str) -> float | None:
        """Of the other members that share blocks of this kind."""
        kind = asker.group.name, fingerprint
        if kind not in self._last_reset:
            self._last_reset[kind] = _latest_two([m for m in self._by_address.values() if m.kind == kind])
        times = [member.reset_at for member in self._last_reset[kind] if member is not asker]
        if asker.status.disk.size and kind in self._resets_of_departed:
            times.append(self._resets_of_departed[kind])
        return max(times, default=None)

    def leave(self, member: Member, why: str) -> None:
        if not member.gone:
            member.gone = True
            del self._by_address[member.address]
            self._directory.leave(member.number)
            self.roster.remove(member.number)
            self._remember_reset(member)
            self._changed(member, why)

    def expire(self, now: float) -> None:
        self.hand_overs.expire(now)
        for member in list(self._by_address.values()):
            if now - member.heard_at > deadlines.FORGET_MEMBER:
                self._dismiss(member, "stayed silent and is forgotten")
            elif now - member.heard_at > deadlines.HIDE_MEMBER and not member.hidden:
                member.hidden = True
                self._directory.hide(member.number)
                self.roster.remove(member.number)
                self._changed(member, "is silent and hidden")

    def decode_share(self, member: Member) -> float | None:
        if not member.status.fingerprint:
            return None
        if self._shares is None:
            nodes = defaultdict(list)
            for other in self.visible():
                if not other.going:  # it saves no more
                    nodes[other.kind].append((other.status.role, other.status.capacity_blocks))
            self._shares = {kind: self._directory.policy.decode_share(alike) for kind, alike in nodes.items()}
        return self._shares.get(member.kind)

    def _remember_reset(self, member: Member) -> None:
        resets = self._resets_of_departed
        if member.reset_at > -math.inf:
            resets[member.kind] = max(member.reset_at, resets.pop(member.kind, -math.inf))
            if len(resets) > _MOST_KINDS:
                del resets[next(iter(resets))]

    def _dismiss(self, member: Member, why: str) -> None:
        self.leave(member, why)
        member.hang_up()

    def _changed(self, member: Member, what: str) -> None:
        self._shares, self._last_reset = None, {}
        logging.info("Member %r at %s %s.", member.status.name, member.address, what)


def _latest_two(members: list[Member]) -> list[Member]:
    return heapq.nlargest(2, (m for m in members if m.reset_at > -math.inf), key=lambda member: member.reset_at)


def _side(status: MemberStatus) -> tuple[object, ...]:
    return status.fingerprint, status.role, status.capacity_blocks
