"""What the supervisor does about a daemon that keeps ending: how long to pause, and what to keep out of the log.

A crash loop is the crashes since a daemon last served for STEADY_SECONDS. Its first is mended at once and logged in
full. This module reads no clock, and uses the standard library alone.
"""

import logging
import re
from collections.abc import Iterable, Iterator

STEADY_SECONDS = 60.0
LONGEST_PAUSE_SECONDS = 10.0

_FIRST_PAUSE_SECONDS = 0.25
_MOST_REMEMBERED = 1000
_TIMESTAMP = re.compile(rb"\d{4}-[\d-]+ [\d:,]+ (?=INFO|WARNING|ERROR)")
_NUMBER = re.compile(rb"0x[0-9a-f]+|\d+")


class CrashLoop:
    def __init__(self) -> None:
        self._crashes = 0
        self._interval = 0.0  # the least time from one daemon's first heartbeat to the start of the next
        self._endings: set[str] = set()
        self._failures: set[bytes] = set()
        self._lines_of_last_run: set[bytes] = set()
        self._lines_of_this_run: set[bytes] = set()

    def crashed(self, ending: str | None, *, served_seconds: float) -> float:
        """Log how the daemon ended, unless that is known or it said so itself. Return the seconds to pause."""
        self._crashes += 1
        if ending and ending not in self._endings:
            self._endings.add(ending)
            logging.warning("The daemon %s. Starting it again.", ending)
        if self._crashes == 2:
            logging.error(
                "The daemon keeps failing. Starting it again after pauses of up to %d s, and logging only what is new.",
                LONGEST_PAUSE_SECONDS,
            )
        self._lines_of_last_run, self._lines_of_this_run = self._lines_of_this_run, set()
        pause = max(0.0, self._interval - served_seconds)
        self._interval = min(LONGEST_PAUSE_SECONDS, max(_FIRST_PAUSE_SECONDS, 2 * self._interval))
        return pause

    def end(self) -> None:
        """The daemon has served for STEADY_SECONDS."""
        if self._crashes > 1:
            logging.info("The daemon is steady again, after %d failures.", self._crashes)
        self._crashes, self._interval = 0, 0.0
        self._endings, self._failures = set(), set()

    def is_news(self, record: bytes) -> bool:
        """Say whether a record of the daemon's output belongs in the log.

        A failure, such as a traceback, is shown once in a crash loop. A line of the log is left out only if the daemon
        keeps failing and its last run had that line too: after one crash, the log should show the recovery.
        """
        timestamp = _TIMESTAMP.match(record)
        text = record[timestamp.end() :] if timestamp else record
        if timestamp and not text.startswith(b"ERROR"):
            _remember(self._lines_of_this_run, text)
            return self._crashes < 2 or text not in self._lines_of_last_run
        failure = _NUMBER.sub(b"#", text)  # ids and addresses differ from run to run
        is_known = failure in self._failures
        _remember(self._failures, failure)
        return not (self._crashes and is_known)


def records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each line by itself, but a traceback whole, so that a new one keeps the frames it shares with others."""
    traceback: list[bytes] = []
    for line in lines:
        if line.startswith(b"Traceback ") or (traceback and line.startswith(b" ")):
            traceback.append(line)
        else:
            yield b"".join([*traceback, line])
            traceback = []
    if traceback:
        yield b"".join(traceback)


def _remember(seen: set[bytes], text: bytes) -> None:
    if len(seen) < _MOST_REMEMBERED:
        seen.add(text)
