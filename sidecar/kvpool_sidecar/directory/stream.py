"""One stream to the metaserver. Requests may come from any thread; answers come back in the same order.

The metaserver's first headers prove the token and set a challenge. Nothing is sent or believed until then.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress

import grpc

from kvpool.protocol import deadlines
from kvpool_common.api.proto import directory_pb2 as pb
from kvpool_common.api.proto.directory_pb2_grpc import DirectoryStub
from kvpool_common.auth.proofs import CHALLENGE, PROOF, Proofs, new_nonce
from kvpool_common.auth.token import NO_TOKEN, Token
from kvpool_common.process import start_vital_thread
from kvpool_common.serving.rpc import describe, open_channel


class StreamEnded(Exception):
    pass


class DirectoryStream:
    """`on_answer` sees each answer, in order, before its caller does. If it raises ValueError, the stream ends."""

    def __init__(
        self, address: str, token: Token, *, on_answer: Callable[[pb.Answer], None], on_end: Callable[[], None]
    ) -> None:
        self._on_answer, self._on_end = on_answer, on_end
        self._outgoing: queue.SimpleQueue[pb.Request | None] = queue.SimpleQueue()
        self._waiting: deque[tuple[Future[pb.Answer], float]] = deque()  # each with the time when it was asked
        self._lock = threading.Lock()
        self.ended: str | None = None
        self.token = token.to_offer()
        self._proofs = Proofs(self.token, new_nonce())
        self._hello_proof: Future[str | None] = Future()
        self._channel = open_channel(address)
        self._answers = DirectoryStub(self._channel).Join(self._requests(), metadata=self._proofs.opening())
        start_vital_thread("directory", self._receive)

    @property
    def seconds_waited(self) -> float:
        """How long the oldest unanswered request has waited."""
        with suppress(IndexError):
            return time.monotonic() - self._waiting[0][1]
        return 0.0

    @property
    def is_behind(self) -> bool:
        """Whether requests queue up. One slow answer alone is no sign of that."""
        return len(self._waiting) > 1 and self.seconds_waited > deadlines.DIRECTORY_BEHIND

    def ask(self, request: pb.Request, *, timeout: float, on_late: Callable[[], None] | None = None) -> pb.Answer:
        """`on_late` is called once the metaserver counts as away. The wait then goes on."""
        answer: Future[pb.Answer] = Future()
        with self._lock:
            if self.ended:
                raise StreamEnded(self.ended)
            self._waiting.append((answer, time.monotonic()))
            self._outgoing.put(request)
        deadline = time.monotonic() + timeout
        if on_late and not wait([answer], deadlines.DIRECTORY_ANSWER).done:
            on_late()
        try:
            return answer.result(deadline - time.monotonic())
        except TimeoutError:
            raise StreamEnded(f"no answer within {timeout:g} s") from None

    def close(self) -> None:
        self._outgoing.put(None)
        self._channel.close()

    def _requests(self) -> Iterator[pb.Request]:
        if (proof := self._hello_proof.result()) is None:
            return
        for request in iter(self._outgoing.get, None):
            if request.HasField("hello"):
                request.hello.proof = proof
            yield request

    def _meet_challenge(self) -> str | None:
        """Return None if the other end does not prove the token."""
        headers = dict(self._answers.initial_metadata() or ())
        challenge = str(headers.get(CHALLENGE, "")).encode()
        if self.token == NO_TOKEN or self._proofs.matches(headers.get(PROOF), b"join", challenge):
            return self._proofs.over(b"hello", challenge)
        return None

    def _receive(self) -> None:
        self._hello_proof.set_result(proof := self._meet_challenge())
        ended = "it closed the stream" if proof else "it does not prove the pool's token: give it the same --token-file"
        try:
            for answer in self._answers:  # raises the metaserver's own words if it has refused
                if not proof:
                    break
                if not self._waiting:
                    raise ValueError("it answered what was not asked")
                self._on_answer(answer)
                self._waiting.popleft()[0].set_result(answer)
        except (grpc.RpcError, ValueError) as error:
            ended = describe(error)
        with self._lock:
            self.ended = ended
        for waiting, _ in self._waiting:
            waiting.set_exception(StreamEnded(ended))
        self._on_end()
