"""The visible members as the sidecars know them, kept so that each can be told only what has changed."""

from itertools import takewhile

from kvpool_common.api.proto import directory_pb2 as pb


class Roster:
    def __init__(self) -> None:
        self.version = 0
        self._entries: dict[int, pb.Member] = {}
        self._changed_in: dict[int, int] = {}  # the version of each number's last change, oldest first
        self._whole: pb.Roster | None = None

    def add(self, entry: pb.Member) -> None:
        self._entries[entry.number] = entry
        self._note_change(entry.number)

    def remove(self, number: int) -> None:
        if self._entries.pop(number, None) is not None:
            self._note_change(number)

    def whole(self) -> pb.Roster:
        if self._whole is None:
            self._whole = pb.Roster(members=self._entries.values())
        return self._whole

    def changes_since(self, version: int) -> pb.Roster:
        numbers = list(takewhile(lambda number: self._changed_in[number] > version, reversed(self._changed_in)))
        present = [self._entries[number] for number in numbers if number in self._entries]
        return pb.Roster(partial=True, members=present, gone=set(numbers).difference(self._entries))

    def _note_change(self, number: int) -> None:
        self.version += 1
        self._changed_in.pop(number, None)
        self._changed_in[number] = self.version
        self._whole = None
