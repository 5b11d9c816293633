"""The sidecars behind the directory's member numbers. The caller passes the time, and a way to hang up.

A member that falls silent is hidden, and later forgotten.
"""

import logging
import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpool.protocol import deadlines
from kvpool_common.api.reports import Hint
from kvpool_common.api.status import MemberStatus
from kvpool_metaserver.directory.directory import Directory
from kvpool_metaserver.directory.groups import Group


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
    hidden: bool = False
    gone: bool = False

    @property
    def kind(self) -> tuple[str, str]:
        """Members of one kind share blocks."""
        return self.group.name, self.status.fingerprint


class Members:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._by_address: dict[str, Member] = {}
        self._shares: dict[tuple[str, str], float | None] | None = None
        self.version = 0  # of the list of visible members

    def visible(self) -> list[Member]:
        return [member for member in self._by_address.values() if not member.hidden]

    def join(
        self, address: str, group: Group, status: MemberStatus, *, now: float, hang_up: Callable[[], object]
    ) -> Member:
        if earlier := self._by_address.get(address):
            self._dismiss(earlier, "joins again")
        member = self._by_address[address] = Member(self._directory.join(), address, group, status, now, hang_up)
        self._changed(member, "joined")
        return member

    def hear(self, member: Member, status: MemberStatus | None, *, now: float) -> None:
        member.heard_at = now
        if status is not None:
            if _side(status) != _side(member.status):
                self._shares = None
            member.status = status
        if member.hidden:
            member.hidden = False
            self._directory.show(member.number)
            self._changed(member, "is heard again")

    def leave(self, member: Member, why: str) -> None:
        if not member.gone:
            member.gone = True
            del self._by_address[member.address]
            self._directory.leave(member.number)
            self._changed(member, why)

    def expire(self, now: float) -> None:
        for member in list(self._by_address.values()):
            if now - member.heard_at > deadlines.FORGET_MEMBER:
                self._dismiss(member, "stayed silent and is forgotten")
            elif now - member.heard_at > deadlines.HIDE_MEMBER and not member.hidden:
                member.hidden = True
                self._directory.hide(member.number)
                self._changed(member, "is silent and hidden")

    def decode_share(self, member: Member) -> float | None:
        if not member.status.fingerprint:
            return None
        if self._shares is None:
            nodes = defaultdict(list)
            for other in self.visible():
                nodes[other.kind].append((other.status.role, other.status.capacity_blocks))
            self._shares = {kind: self._directory.policy.decode_share(alike) for kind, alike in nodes.items()}
        return self._shares.get(member.kind)

    def _dismiss(self, member: Member, why: str) -> None:
        self.leave(member, why)
        member.hang_up()

    def _changed(self, member: Member, what: str) -> None:
        self.version += 1
        self._shares = None
        logging.info("Member %r at %s %s.", member.status.name, member.address, what)


def _side(status: MemberStatus) -> tuple[object, ...]:
    return status.fingerprint, status.role, status.capacity_blocks
