"""Blocks from before a reset never come back."""

import shutil

import pytest

from harness.support import eventually
from tests.disk.pods import LENGTH, prompts
from tests.live.faults.parts import BLOCK

OLD, NEW = prompts("old", 20), prompts("new", 20)
RESETS = {"engine": lambda pod: pod.engine.reset(), "admin API": lambda pod: pod.sidecar.post("/v1/reset")}


def opened(pod):
    eventually(lambda: pod.disk["capacityBlocks"])
    pod.engine.sync_directory()
    return pod


@pytest.mark.parametrize("reset", RESETS)
def test_a_reset_empties_the_disk_for_this_pod_its_peers_and_its_successor(pods, reset):
    pods.fleet.metaserver()
    pod, peer = pods.start(), pods.start(rows=0)
    pod.save(OLD)

    RESETS[reset](pod)

    assert (pod.disk["blocks"], peer.whole(OLD), pod.whole(OLD)) == (0, 0, 0)
    pod.save(NEW)
    peer.stop()
    pod.stop()
    successor = opened(pods.start())
    assert (successor.whole(OLD), successor.whole(NEW)) == (0, 20)


@pytest.mark.parametrize("reset", RESETS)
def test_files_that_outlast_a_reset_are_void(pods, reset, tmp_path):
    pod = pods.start()
    pod.save(OLD)
    pod.stop()
    shutil.copytree(pods.volume, tmp_path / "backup")
    pod = opened(pods.start())

    RESETS[reset](pod)
    pod.kill()
    shutil.copytree(tmp_path / "backup", pods.volume, dirs_exist_ok=True)

    successor = opened(pods.start())
    assert (successor.disk["blocks"], successor.whole(OLD)) == (0, 0)


def test_a_reset_before_any_engine_has_attached_reaches_the_disk(pods):
    pod = pods.start()
    pod.save(OLD)
    pod.stop()
    sidecar = pods.fleet.sidecar("--disk-dir", str(pods.volume), "--disk-size", "8Mi")
    pods.fleet.wait_ready()

    sidecar.post("/v1/reset")
    sidecar.kill()

    assert opened(pods.start()).whole(OLD) == 0


def test_a_reset_reaches_the_files_of_the_pods_earlier_model(pods):
    pod = pods.start()
    pod.save(OLD)
    pod.engine.close()
    pod.engine = pods.attach(pod.sidecar, block_bytes=BLOCK // 2)

    opened(pod).sidecar.post("/v1/reset")
    pod.stop()

    assert opened(pods.start()).whole(OLD) == 0


def test_one_engines_reset_keeps_what_its_sibling_still_has_in_memory_off_the_disk(pods):
    pod = pods.start()
    sibling = pods.attach(pod.sidecar)
    pod.save(OLD)

    pod.engine.reset()

    assert sibling.load(OLD[-1]) == LENGTH
    pod.push_out()
    assert pod.whole(OLD) == 0


@pytest.mark.parametrize("who_knows", ["a running pod", "the metaserver", "another volume"])
def test_a_volume_that_had_no_pod_during_a_reset_comes_back_without_its_blocks(pods, who_knows, tmp_path):
    metaserver = pods.fleet.metaserver()
    away = pods.start("--hand-over-seconds", "0")
    away.save(OLD)
    away.stop()
    other = pods.start(volume=tmp_path / "other")

    other.engine.reset()
    eventually(other.engine.sync_directory)
    if who_knows != "a running pod":
        other.stop()
    if who_knows == "another volume":
        metaserver.kill()
        metaserver.start()
    back = opened(pods.start())
    if who_knows == "another volume":  # which comes back second
        assert back.disk["blocks"] > 0
        pods.start(volume=tmp_path / "other")
        eventually(lambda: back.disk["blocks"] == 0)

    assert back.whole(OLD) == 0
    back.save(NEW)
    assert back.whole(NEW) == 20


@pytest.fixture
def waiting(pods):
    """A stopped metaserver, and a pod that needs its word to adopt another's files."""
    metaserver, pod = pods.fleet.metaserver(), pods.start()
    pod.save(OLD)
    pod.stop()
    metaserver.kill()
    pod = pods.start()
    eventually(lambda: "metaserver" in pod.trouble)
    return metaserver, pod


def test_another_pods_blocks_wait_for_the_metaserver(waiting):
    metaserver, pod = waiting

    assert pod.whole(OLD) == 0
    metaserver.start()
    eventually(lambda: pod.whole(OLD) == 20)


def test_the_wait_for_the_metaserver_is_named_no_longer_than_it_lasts(waiting):
    metaserver, pod = waiting

    metaserver.start()

    eventually(lambda: pod.disk["blocks"] and pod.engine.sync_directory())
    assert pod.trouble == ""


def test_a_peers_reset_leaves_a_running_pods_disk_alone(pods):
    pods.fleet.metaserver()
    pod = pods.start()
    pod.save(OLD)
    pod.stop()
    pod = opened(pods.start())
    other = pods.start()

    other.engine.reset()
    eventually(other.engine.sync_directory)
    pod.save(NEW)

    assert pod.whole(OLD) == 20
