"""Keep a process attached to its sidecar, through restarts of either. Only the first attempt makes a caller wait.

A background thread connects, shakes hands, receives the pool's descriptor and then watches the connection. Callers only
read `connection`, which is None whenever that thread has none to offer.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from kvpool.protocol import deadlines
from kvpool.protocol.index import KeyFinder
from kvpool.protocol.messages import Attach, Attached, FrameReader, ProtocolError, Refused, Reply, frame
from kvpool.protocol.socket_path import check_socket_path
from kvpool.session.connection import Connection
from kvpool.session.listener_check import check_listener
from kvpool.session.mapping import Mapping
from kvpool.session.signals import reraise_if_callers

logger = logging.getLogger("kvpool")

_RETRY_SECONDS = 0.1
_PROBE_SECONDS = 0.5


class Attachment:
    """`connection` is None while detached, and `index` lasts as long. `mapping` outlives it, for running copies.

    The sidecar counts this process as a writer for as long as the mapping exists.
    `introduce` makes the first message of each connection, and `probe` is called twice a second while one stands.
    `on_mapping` is called on a thread of its own for each newly mapped file; by default the pages are faulted in.
    """

    def __init__(
        self,
        socket_path: str,
        *,
        introduce: Callable[[], Attach],
        probe: Callable[[Connection], None] = lambda connection: None,
        on_mapping: Callable[[Mapping, threading.Event], None] | None = Mapping.prefault,
    ) -> None:
        check_socket_path(socket_path)
        self.mapping: Mapping | None = None
        self.index: KeyFinder | None = None
        self.refusal: str | None = None  # why the sidecar will not take this engine as it is
        self._path = socket_path
        self._introduce, self._probe, self._on_mapping = introduce, probe, on_mapping
        self._connection: Connection | None = None
        self._trouble: str | None = None
        self._pid = os.getpid()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._stay_attached, name="kvpool-attach", daemon=True)

    def start(self) -> None:
        """Try once, for at most two seconds, and go on in the background."""
        self._attach()
        self._thread.start()

    @property
    def connection(self) -> Connection | None:
        connection = self._connection
        # A forked child shares its parent's socket, and would take the parent's replies.
        return None if connection is None or connection.broken or os.getpid() != self._pid else connection

    def close(self) -> None:
        """Open write leases end once this process holds no view of the pool any more."""
        if self._closing.is_set() or os.getpid() != self._pid:
            return
        self._closing.set()
        if connection := self.connection:
            connection.hang_up()
        self._thread.join(2 * deadlines.HANDSHAKE)

    def _stay_attached(self) -> None:
        while True:
            if connection := self._connection:
                while connection.lasts(_PROBE_SECONDS) and not self._closing.is_set():
                    self._probe(connection)
                self._connection = self.index = None
                connection.close()
                if not self._closing.is_set():
                    self._note_trouble("The sidecar closed the connection or missed a deadline.")
            if self._closing.wait(_RETRY_SECONDS):
                self.mapping = None  # a thread that is in the middle of a copy still has its view
                return
            self._attach()

    def _attach(self) -> None:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(deadlines.HANDSHAKE)
            sock.connect(self._path)
            check_listener(sock)
            reply = self._shake_hands(sock)
        except (OSError, ValueError, ProtocolError) as error:
            reraise_if_callers(error)
            reply = Refused(f"No sidecar answers at {self._path}: {error}", for_now=True)
        if isinstance(reply, Refused):
            with sock, suppress(OSError):  # so that a late sidecar knows, even if a forked child holds it open
                sock.shutdown(socket.SHUT_RDWR)
            self.refusal = None if reply.for_now else reply.reason
            self._note_trouble(reply.reason)
            return
        connection = Connection(sock)
        self._probe(connection)
        self._connection, self.refusal = connection, None
        if self._trouble:
            logger.warning("kvpool: attached to the sidecar again.")
        self._trouble = None

    def _shake_hands(self, sock: socket.socket) -> Attached | Refused:
        sock.sendall(frame(1, self._introduce()), socket.MSG_NOSIGNAL)
        data, fds, _, _ = socket.recv_fds(sock, 1 << 16, 2)
        try:
            match FrameReader[Reply](Reply).feed(data):
                case [(_, Refused() as refused)]:
                    self._unmap_if_replaced_by(refused.allocating)
                    return refused
                case [(_, Attached() as attached)] if fds:
                    mapping = self._map(fds[0], attached.size)
                    self.index = mapping.index_in(fds[1]) if len(fds) > 1 else None
                    return attached
            raise ProtocolError("it did not answer the handshake")
        finally:
            for fd in fds:
                os.close(fd)

    def _map(self, fd: int, size: int) -> Mapping:
        mapping = Mapping(fd, size)
        if self.mapping is None or self.mapping.file_id != mapping.file_id:
            self.mapping = mapping
            if self._on_mapping:
                threading.Thread(target=self._on_mapping, args=(mapping, self._closing), daemon=True).start()
        return self.mapping

    def _unmap_if_replaced_by(self, inode: tuple[int, int] | None) -> None:
        """Let go of a file that the sidecar has lost. Its pages may be the very ones that the new file waits for."""
        if inode and self.mapping and self.mapping.file_id[:2] != inode:
            self.mapping = None

    def _note_trouble(self, trouble: str) -> None:
        if self._trouble is None or (self.refusal and trouble != self._trouble):
            logger.warning("kvpool: working without the pool for now. %s", trouble)
        self._trouble = trouble
