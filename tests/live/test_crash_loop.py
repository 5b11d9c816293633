"""A real supervisor over a daemon that fails each time."""

import socket

import psutil
import pytest

from harness.support import eventually
from kvpool_common.address import Address

# Runs in each of the sidecar's processes. While the switch file exists, the daemon meets its fault soon after serving.
SABOTAGE = """
import os, pathlib, signal, sys
if "kvpool_sidecar.daemon" in sys.orig_argv:
    from kvpool_sidecar.app import Sidecar
    here, rounds = pathlib.Path(__file__).parent, []
    with (here / "starts").open("a") as starts:
        starts.write(".")
    def keep_up(sidecar, keep_up=Sidecar.keep_up):
        rounds.append(keep_up(sidecar))
        if len(rounds) > 1 and (here / "switch").exists():
            {fault}
    Sidecar.keep_up = keep_up
"""


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    def install(fault):
        (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(fault=fault))
        (tmp_path / "switch").touch()
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return install


def wait_for_starts(folder, count):
    eventually(lambda: len((folder / "starts").read_text()) >= count, 120)


@pytest.mark.parametrize(
    ("fault", "said"),
    [("raise KeyError(os.getpid())", "Traceback"), ("os.kill(os.getpid(), signal.SIGKILL)", "status -9")],
)
def test_a_daemon_that_keeps_crashing_as_it_serves_is_logged_once_and_serves_when_the_fault_is_gone(
    fleet, tmp_path, sabotage, fault, said
):
    sabotage(fault)
    sidecar = fleet.sidecar()

    wait_for_starts(tmp_path, 5)
    (tmp_path / "switch").unlink()
    fleet.wait_ready()

    log = sidecar.log()
    assert [log.count(words) for words in (said, "The daemon ended", "keeps failing")] == [1, 1, 1]
    assert log.count("Serving a pool") <= 2
    assert sidecar.stop() == 0


def test_the_supervisor_keeps_the_pause_that_the_crash_loop_asks_for(fleet, tmp_path, sabotage):
    sabotage("os._exit(3)")
    with (tmp_path / "sitecustomize.py").open("a") as module:
        module.write("from kvpool_sidecar.crashes import CrashLoop\nCrashLoop.crashed = lambda *_, **__: 3600\n")
    sidecar = fleet.sidecar()
    eventually(lambda: (tmp_path / "starts").exists() and not psutil.Process(sidecar.pid).children())

    with pytest.raises(AssertionError):
        eventually(lambda: psutil.Process(sidecar.pid).children(), 2)
    assert sidecar.stop() == 0


def test_a_daemon_that_cannot_start_says_why_once(fleet, tmp_path, sabotage):
    sabotage("pass")
    sidecar = fleet.sidecar("--keep-trying", start=False)

    with socket.create_server(Address.parse(sidecar.listen)):
        sidecar.start()
        wait_for_starts(tmp_path, 4)

        assert sidecar.log().count("Address already in use") == 1
