"""A `SyntheticEngine` in a process of its own, and both ends of the pipe to it."""

import pkgutil
import sys
from multiprocessing.connection import Connection
from typing import Any

from bench.results import WrongResult
from bench.synthetic_engine import SyntheticEngine

_PATIENCE_SECONDS = 300


class ContenderFailed(Exception):
    pass


class ContenderProcess:
    def __init__(self, name: str, pipe: Connection) -> None:
        self._name, self._pipe = name, pipe

    def begin(self, *message: object) -> None:
        self._pipe.send(message)

    def end(self) -> Any:
        try:
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise ContenderFailed(f"{self._name} hangs.")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ContenderFailed(f"{self._name} died.") from None
        if isinstance(answer, WrongResult):
            raise WrongResult(f"{self._name}: {answer}")
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.end()


def serve(pipe: Connection) -> None:
    store, options, call_bytes = pipe.recv()
    engine = SyntheticEngine(pkgutil.resolve_name(store)(**options), call_bytes=call_bytes)
    pipe.send(None)
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send(getattr(engine, method)(*arguments))
        except WrongResult as error:
            pipe.send(error)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
