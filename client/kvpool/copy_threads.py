"""Run the parts of one large copy on several threads, since one core cannot use all of the memory's bandwidth.

The threads last for one copy, so a fork or the interpreter's exit finds no pool of them to look after. They meet at
plain locks alone: a signal can leave a condition or a future locked, since those are written in Python.
"""

import threading
from collections.abc import Callable, Sequence

from kvpool.session.signals import reraise_if_callers

Part = Callable[[], None]


class _SharedPart:
    """A part that is done once, by whoever comes first."""

    def __init__(self, part: Part) -> None:
        self.error: Exception | None = None
        self._part: Part | None = part
        self._running = threading.Lock()

    def take(self) -> None:
        """Return once the part is done, by this thread or another, or withdrawn."""
        with self._running:
            part, self._part = self._part, None
            try:
                if part is not None:
                    part()
            except Exception as error:
                self.error = error

    def withdraw(self) -> None:
        with self._running:
            self._part = None


class CopyThreads:
    def __init__(self) -> None:
        self._shared: list[_SharedPart] = []

    def run(self, own: Part, others: Sequence[Part]) -> None:
        """Offer each of `others` to a new thread, and do those that no thread has begun once `own` is done."""
        self._shared = [_SharedPart(part) for part in others]
        try:
            for shared in self._shared:
                try:
                    threading.Thread(target=shared.take, name="kvpool-copy", daemon=True).start()
                except RuntimeError as error:  # the process may start no more threads
                    reraise_if_callers(error)
            own()
            for shared in self._shared:
                shared.take()
                if shared.error is not None:
                    raise shared.error
        finally:
            self.stop()

    def stop(self) -> None:
        """Once this has returned, no part runs any more. `run` calls it too, but a signal may cut that short."""
        for shared in self._shared:
            shared.withdraw()
