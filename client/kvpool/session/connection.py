"""One connection to the sidecar, shared by any number of threads and calls.

There is no reader thread, whose wake-up would double the cost of a call. Whoever waits for a reply reads the socket
and files the replies of others. Nothing here waits past a deadline.

A signal handler may raise after any call here. If a frame may then be half sent or half read, the connection is cut.
"""

import select
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvpool.protocol.messages import FrameReader, Granted, Progress, ProtocolError, Reply, Request, frame
from kvpool.session.signals import reraise_if_callers

_RECEIVE_BYTES = 1 << 16
_RECHECK_SECONDS = 0.1  # a signal can keep a reader from waking those who wait for it


@dataclass(slots=True)
class Call:
    id: int
    patience: float
    deadline: float
    reply: Reply | None = None
    progress: Progress | None = None  # the latest
    parts: list[Granted] = field(default_factory=list)


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self.broken = False
        self._socket = connected
        self._frames: FrameReader[Reply] = FrameReader(Reply)
        self._calls: dict[int, Call] = {}
        self._sending = threading.Lock()
        self._lock = threading.Lock()  # the condition's, which is several times faster to enter by itself
        self._turn = threading.Condition(self._lock)
        self._reading = False
        self._readable = _poller(connected, select.POLLIN)
        self._writable = _poller(connected, select.POLLOUT)
        self._hung_up = _poller(connected, select.POLLRDHUP)

    def start(self, call_id: int, request: Request, patience: float) -> Call:
        call = self._calls[call_id] = Call(call_id, patience, time.monotonic() + patience)
        self.send(call_id, request, patience)
        return call

    def send(self, call_id: int, request: Request, patience: float) -> None:
        data, held, sent = memoryview(frame(call_id, request)), list[bool](), False
        try:
            # One call both takes the lock and notes that, so that no signal can come between the two.
            held.extend(map(self._sending.acquire, [True], [patience]))
            sent = held[0] and self._send_all(data, time.monotonic() + patience)
        except OSError as error:
            reraise_if_callers(error)
        finally:
            if not sent:
                self.broken = True  # before another frame can follow half of this one
            if held == [True]:
                self._sending.release()
            if not sent:
                self.cut()

    def settle(self, call: Call, *, wait: bool) -> bool:
        """Return whether the call is over: answered, past its deadline, or cut off."""
        while call.reply is None and not self.broken:
            # Read at least once, so that a caller who was itself descheduled still finds its reply.
            self._read(call, max(0.0, call.deadline - time.monotonic()) if wait else 0.0)
            if call.reply is None and not self.broken and time.monotonic() < call.deadline:
                if not wait:
                    return False
            else:
                break
        self.forget(call.id)
        return True

    def parts(self, call: Call) -> Iterator[Granted]:
        """Yield the call's parts as they come, until it has its reply or `settle` would not wait."""
        while call.reply is None and not self.broken and (seconds := call.deadline - time.monotonic()) > 0:
            if call.parts:
                yield call.parts.pop(0)
            else:
                self._read(call, seconds)

    def forget(self, call_id: int) -> None:
        self._calls.pop(call_id, None)

    def lasts(self, seconds: float) -> bool:
        """Wait for the connection to end, and return whether it still stands. For one thread only."""
        return not self._hung_up.poll(seconds * 1000) and not self.broken

    def hang_up(self) -> None:
        """Send no more. The sidecar closes its end once it has handled all that was sent."""
        self._shut_down(socket.SHUT_WR)

    def cut(self) -> None:
        self.broken = True
        self._shut_down(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        with self._sending, self._turn:  # no one may poll a descriptor whose number is about to be reused
            while self._reading:
                self._turn.wait(_RECHECK_SECONDS)
            self._socket.close()

    def _shut_down(self, how: int) -> None:
        try:
            self._socket.shutdown(how)
        except OSError as error:
            reraise_if_callers(error)

    def _send_all(self, data: memoryview, deadline: float) -> bool:
        while data and not self.broken:
            try:
                data = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
            except BlockingIOError as error:
                reraise_if_callers(error)
                if not self._writable.poll(max(0.0, deadline - time.monotonic()) * 1000):
                    break
        return not data

    def _read(self, call: Call, seconds: float) -> None:
        reading = failed = False
        try:
            with self._lock:
                if call.reply is not None or self.broken:
                    return
                if self._reading:
                    self._turn.wait(min(seconds, _RECHECK_SECONDS))
                    return
                self._reading = reading = True
            if self._readable.poll(seconds * 1000):
                failed = True  # until all that was received is filed
                self._receive()
                failed = False
        except (OSError, ProtocolError) as error:
            reraise_if_callers(error)
            failed = True
        finally:
            if failed:
                self.broken = True  # before another thread reads on from the middle of a frame
            if reading:
                with self._lock:
                    self._reading = False
                    self._turn.notify_all()
            if failed:
                self.cut()

    def _receive(self) -> None:
        while data := self._socket.recv(_RECEIVE_BYTES):
            for call_id, reply in self._frames.feed(data):
                if (call := self._calls.get(call_id)) is None:
                    continue
                if isinstance(reply, Progress):
                    call.progress, call.deadline = reply, time.monotonic() + call.patience
                    if reply.part:
                        call.parts.append(reply.part)
                else:
                    call.reply = reply
                    self.forget(call_id)  # its caller may have been interrupted
            if len(data) < _RECEIVE_BYTES or not self._readable.poll(0):
                return
        self.cut()


def _poller(connected: socket.socket, events: int) -> "select.poll":
    poller = select.poll()
    poller.register(connected, events)
    return poller
