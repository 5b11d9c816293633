"""Logs have one line for each change of state, and none for work or for another try."""

import time

import pytest

from harness.support import eventually, metric
from tests.monitoring.engines import attach, load, save

RETRIES_SECONDS = 2  # a sidecar tries its metaserver twice a second


class Log:
    def __init__(self, daemon):
        self._daemon, self._seen = daemon, 0

    def expect(self, *phrases):
        """Since the last call, there is one new line for each phrase, in any order."""
        eventually(lambda: len(self._new()) >= len(phrases))
        new = self._new()
        assert len(new) == len(phrases), new
        assert all(any(phrase in line for line in new) for phrase in phrases), new
        self._seen += len(new)

    def _new(self):
        return self._daemon.log().splitlines()[self._seen :]


@pytest.fixture
def joined(fleet):
    metaserver, sidecar = fleet.metaserver(), fleet.sidecar(size="16Mi", start=False)
    fleet.wait_ready()
    sidecar.start()
    fleet.wait_ready()
    return metaserver, sidecar


def test_work_logs_nothing_and_each_change_of_state_logs_one_line(joined):
    metaserver, sidecar = joined
    directory_log, log = Log(metaserver), Log(sidecar)
    directory_log.expect("Metaserver on", "joined")
    log.expect("Serving a pool", "Joined the metaserver", "NIXL is up")

    with attach(sidecar) as engine:
        log.expect("Carved the pool", "An engine attached")
        for prompt in range(20):
            save(engine, prompt, 32)
            load(engine, prompt, 40)
            for daemon in joined:
                assert [daemon.request("GET", route)[0] for route in ("/", "/metrics", "/absent")] == [200, 200, 404]
        assert metric(sidecar, 'kvpool_evictions_total{class="retained"}') > 0
        log.expect()
        directory_log.expect()

        metaserver.kill()
        eventually(lambda: not metric(sidecar, "kvpool_metaserver_connected"))
        time.sleep(RETRIES_SECONDS)
        log.expect("Not sharing for now")

        metaserver.start()
        log.expect("Joined the metaserver")
        directory_log.expect("Metaserver on", "joined")

    log.expect("An engine detached")
    sidecar.stop()
    log.expect("Leaving", "Handed over 0 blocks", "Stopped")
    directory_log.expect("is leaving", "left")


def test_a_peer_that_keeps_refusing_takes_one_line(fleet):
    fleet.metaserver()
    sidecar, peer = fleet.sidecar(), fleet.sidecar("--advertise", f"127.0.0.1:{fleet.free_port()}")
    eventually(lambda: sidecar.is_ready() and peer.is_ready(), 120)

    with attach(sidecar) as loader, attach(peer) as saver:
        save(saver, "prompt", 4)
        before = [len(daemon.log().splitlines()) for daemon in (sidecar, peer)]
        eventually(lambda: not load(loader, "prompt", 4) and metric(sidecar, "kvpool_failed_fetches_total") >= 2)
        ours, theirs = (daemon.log().splitlines()[seen:] for daemon, seen in zip((sidecar, peer), before, strict=True))

    assert (["Cannot fetch from 'sidecar-1'" in line for line in ours], theirs) == ([True], [])
