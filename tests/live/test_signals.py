"""Whatever a signal handler raises, wherever in a call, reaches the caller and leaves no lease open."""

import itertools
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of
from kvpool import client
from kvpool.protocol.layout import size_for
from kvpool_cli.local.fleet import Fleet

BLOCK, COUNT = 4096, 4
NAMES = itertools.count()


@pytest.fixture(scope="module")
def sidecar():
    with Fleet() as fleet:
        sidecar = fleet.sidecar(size=size_for(64, BLOCK))
        fleet.wait_ready()
        yield sidecar


@pytest.fixture
def pool(sidecar):
    with kvpool.connect(sidecar.socket, fingerprint="model", block_bytes=BLOCK) as pool:
        yield pool


def saved(pool):
    """Return new hashes once the pool has their blocks. The link may have been cut, and be coming back."""
    hashes = hashes_of(next(NAMES), COUNT)
    eventually(lambda: pool.save(hashes, bytes_of(hashes, BLOCK)) == COUNT, seconds=20)
    return hashes


def leased(pool, sidecar):
    saved(pool)  # so that the sidecar has handled all that came before
    return sidecar.get("/v1/stats")["leased"]


@contextmanager
def raising_at(point, error):
    """Raise at the nth place where Python would run a signal handler: on entering a function, or after a C call."""
    places, raised = itertools.count(), []

    def profile(frame, event, argument):
        ours = frame.f_globals["__name__"].startswith("kvpool")
        # An exception in a generator's clean-up is ignored by Python itself.
        if ours and event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>" and next(places) == point:
            raised.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise error

    sys.setprofile(profile)
    try:
        yield raised
    finally:
        sys.setprofile(None)


@contextmanager
def alarm_while(waiting):
    """Have a real handler raise TimeoutError, once `waiting` has returned on another thread."""

    def time_out(number, frame):
        raise TimeoutError("the caller's own")

    def signal_the_caller():
        waiting()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, time_out)
    thread = threading.Thread(target=signal_the_caller)
    thread.start()
    try:
        yield
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("call", ["save", "load"])
def test_a_call_may_be_interrupted_anywhere(pool, sidecar, call, error):
    for point in itertools.count():
        hashes = saved(pool) if call == "load" else hashes_of(next(NAMES), COUNT)
        right, caught = bytes_of(hashes, BLOCK), None
        buffer = bytearray(right if call == "save" else len(right))
        try:
            with raising_at(point, error) as place:
                getattr(pool, call)(hashes, buffer)
        except error as exception:
            caught = exception
        if not place:
            break

        assert caught is not None, f"swallowed at {place}"
        assert leased(pool, sidecar) == 0, f"leaked at {place}"
        out = bytearray(len(right))
        assert pool.load(hashes, out) == 0 or out == right.tobytes(), f"wrong bytes after {place}"
    assert point > 50


@pytest.mark.parametrize("call", ["save", "load", "demote"])
def test_an_alarm_ends_a_wait_for_a_frozen_sidecar_and_costs_no_connection(pool, sidecar, call):
    hashes, daemon, link = saved(pool), sidecar.daemon_pid(), pool._session.attachment.connection
    arguments = {"save": [bytes_of(hashes, BLOCK)], "load": [bytearray(COUNT * BLOCK)], "demote": []}[call]
    caller = threading.main_thread().ident

    def waiting():
        def stack():
            return [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._current_frames()[caller])]

        eventually(lambda: "_read" in stack())

    os.kill(daemon, signal.SIGSTOP)
    try:
        eventually(
            lambda: all("State:\tT" in each.read_text() for each in Path(f"/proc/{daemon}").glob("task/*/status"))
        )
        with alarm_while(waiting), pytest.raises(TimeoutError, match="the caller's own"):
            getattr(pool, call)(hashes, *arguments)
    finally:
        os.kill(daemon, signal.SIGCONT)

    assert leased(pool, sidecar) == 0
    assert pool._session.attachment.connection is link


def test_an_alarm_ends_a_wait_for_a_handshake(tmp_path):
    with closing(socket.socket(socket.AF_UNIX)) as silent:
        silent.bind(str(tmp_path / "socket"))
        silent.listen()
        accepted = []

        def waiting():
            accepted.append(silent.accept()[0])
            accepted[0].recv(1)

        with alarm_while(waiting), pytest.raises(TimeoutError, match="the caller's own"):
            kvpool.connect(tmp_path / "socket", fingerprint="model", block_bytes=BLOCK)
        accepted[0].close()


def test_an_absent_sidecar_is_no_error_behind_a_library_that_wraps_sockets(tmp_path, monkeypatch):
    connect = socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: connect(*arguments))

    with kvpool.connect(tmp_path / "none", fingerprint="model", block_bytes=BLOCK) as pool:
        assert pool.save([bytes(16)], bytes(BLOCK)) == 0


def test_signals_during_the_clean_up_do_not_keep_it_from_its_end(pool, sidecar, monkeypatch):
    abandon_write, signals = pool._session.abandon_write, iter(range(4))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    def interrupted_at_first(lease):
        if next(signals, None) is not None:
            interrupt()
        abandon_write(lease)

    monkeypatch.setattr(client, "copy_rows", interrupt)
    monkeypatch.setattr(pool._session, "abandon_write", interrupted_at_first)

    with pytest.raises(KeyboardInterrupt):
        pool.save(hashes_of(next(NAMES), COUNT), bytes(COUNT * BLOCK))
    monkeypatch.undo()

    assert leased(pool, sidecar) == 0
