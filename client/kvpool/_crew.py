"""Run the parts of one large copy on several threads, since one core cannot use all of the memory's bandwidth.

The threads last for one copy, so a fork or the interpreter's exit finds no pool of them to look after.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

Part = Callable[[], None]


class Crew:
    def __init__(self) -> None:
        self._offered: list[Future[None]] = []

    def run(self, own: Part, others: Sequence[Part]) -> None:
        """Offer each of `others` to a new thread, and do those that no thread has begun once `own` is done."""
        self._offered = [Future() for _ in others]
        try:
            for offer, part in zip(self._offered, others, strict=True):
                with suppress(RuntimeError):  # the process may start no more threads
                    threading.Thread(target=_take, args=(offer, part), name="kvpool-copy").start()
            own()
            for offer, part in zip(self._offered, others, strict=True):
                part() if offer.cancel() else offer.result()
        finally:
            self.stop()

    def stop(self) -> None:
        """Once this has returned, no part runs any more. `run` calls it too, but a signal may cut that short."""
        for offer in self._offered:
            if not offer.cancel():
                offer.exception()


def _take(offer: Future[None], part: Part) -> None:
    if offer.set_running_or_notify_cancel():
        try:
            part()
        except Exception as error:
            offer.set_exception(error)
        else:
            offer.set_result(None)
