"""An `Engine` in a process of its own, and both ends of the line to it."""

import pkgutil
import sys
from multiprocessing.connection import Connection
from typing import Any

from bench.engine import Engine
from bench.results import WrongResult

_PATIENCE_SECONDS = 300


class ContenderFailed(Exception):
    pass


class Worker:
    def __init__(self, name: str, line: Connection) -> None:
        self._name, self._line = name, line

    def begin(self, *message: object) -> None:
        self._line.send(message)

    def end(self) -> Any:
        try:
            if not self._line.poll(_PATIENCE_SECONDS):
                raise ContenderFailed(f"{self._name} hangs.")
            answer = self._line.recv()
        except (EOFError, ConnectionError):
            raise ContenderFailed(f"{self._name} died.") from None
        if isinstance(answer, WrongResult):
            raise WrongResult(f"{self._name}: {answer}")
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.end()


def serve(line: Connection) -> None:
    store, options, call_bytes = line.recv()
    engine = Engine(pkgutil.resolve_name(store)(**options), call_bytes=call_bytes)
    line.send(None)
    while True:
        method, *arguments = line.recv()
        try:
            line.send(getattr(engine, method)(*arguments))
        except WrongResult as error:
            line.send(error)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
