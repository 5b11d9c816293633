"""What a pod finds on a volume that has outlived others."""

import os
import time

import pytest

import kvpool
from harness.support import bytes_of, eventually, hashes_of
from kvpool_sidecar.disk.format import disk_size_for
from tests.disk.pods import LENGTH, SLOTS, prompts
from tests.live.faults.parts import BLOCK, content, restart_daemon


def token_flags(folder, token):
    (folder / token).write_text(token)
    return "--token-file", str(folder / token)


def test_a_fleet_that_scales_to_zero_comes_back_whole(pods):
    metaserver = pods.fleet.metaserver()
    old, chains = pods.start_many(3), prompts("all", 90)
    for number, pod in enumerate(old):
        pod.save(chains[number::3])

    for pod in old:
        pod.sidecar.terminate()
    eventually(lambda: not any(pod.sidecar.running for pod in old))
    records = metaserver.get("/v1/hand-overs")
    new = pods.start_many(3)

    assert (sum(each["onDisk"] for each in records) >= 2 * SLOTS, [each["lost"] for each in records]) == (True, [0] * 3)
    eventually(lambda: sum(pod.disk["blocks"] for pod in new) >= 90 * LENGTH)
    for pod in new:
        eventually(pod.engine.sync_directory)
    assert new[0].whole(chains) == 90


def test_a_leaving_pod_writes_only_what_peers_do_not_take(pods):
    metaserver = pods.fleet.metaserver()
    leaving, staying, chains = pods.start(), pods.start(rows=0), prompts("few", 5)
    leaving.save(chains)

    leaving.stop()

    (record,) = metaserver.get("/v1/hand-overs")
    assert (record["handedOver"], record["onDisk"], pods.files()) == (5 * LENGTH, 0, [])
    assert staying.whole(chains) == 5


def test_nothing_is_written_on_leaving_to_a_disk_that_ends_with_the_pod(pods):
    pod = pods.start("--disk-ephemeral")
    pod.save(prompts("few", 5))

    pod.stop()

    assert pods.files() == []


def test_a_pod_that_is_already_running_adopts_what_an_old_one_leaves(pods):
    (old, new), chains = pods.start_many(2), prompts("old", 30)
    old.save(chains)
    new.save(prompts("new", 10))
    assert new.whole(chains) == 0, "a pod's files are its own while it lives"

    old.stop()

    eventually(lambda: new.whole(chains) == 30)


@pytest.mark.parametrize("who_dies", ["the daemon", "the pod"])
def test_a_kill_loses_nothing_that_was_written_a_second_earlier(pods, who_dies):
    pod, chains = pods.start(), prompts("old", 30)
    pod.save(chains)
    pod.push_out()
    time.sleep(1)

    if who_dies == "the daemon":
        restart_daemon(pod.sidecar, pod.engine)
    else:
        pod.kill()
        pod = pods.start()

    eventually(lambda: pod.disk["blocks"])
    assert (pod.whole(chains), pod.trouble) == (30, "")


def test_a_smaller_disk_keeps_the_latest_that_fit_and_a_larger_one_keeps_all(pods):
    pod, chains = pods.start(), prompts("old", 60)
    pod.save(chains)
    pod.stop()

    pod = pods.start(rows=1024)
    eventually(lambda: pod.disk["blocks"] == 60 * LENGTH)
    pod.stop()
    pod = pods.start(rows=128)

    eventually(lambda: pod.disk["blocks"] >= 120)
    assert pods.bytes_used() <= disk_size_for(128, BLOCK)
    assert (pod.whole(chains[-14:]), pod.whole(chains[:40]), pod.trouble) == (14, 0, "")


def test_fewer_pods_leave_the_rest_for_later_ones(pods):
    old, chains = pods.start_many(2, rows=128), prompts("all", 32)
    for number, pod in enumerate(old):
        pod.save(chains[number::2])
    for pod in old:
        pod.stop()
    for path in pods.files():  # however long the fleet was away
        os.utime(path, (0, time.time() - 30 * 86400))

    first = pods.start(rows=128)
    eventually(lambda: first.disk["blocks"] == 128)
    second = pods.start(rows=128)
    eventually(lambda: second.disk["blocks"] == 128)

    assert sorted((pod.whole(chains[::2]), pod.whole(chains[1::2])) for pod in (first, second)) == [(0, 16), (16, 0)]


def test_another_pool_on_the_volume_can_neither_read_nor_forge_blocks(pods, tmp_path):
    ours, chains = pods.start(*token_flags(tmp_path, "ours")), prompts("secret", 20)
    ours.save(chains)
    ours.stop()
    our_files = {path: path.read_bytes() for path in pods.files()}
    theirs = pods.start(*token_flags(tmp_path, "theirs"))
    assert theirs.whole(chains) == 0
    theirs.save(forged := prompts("forged", 20))
    theirs.stop()

    assert all(path.read_bytes() == stored for path, stored in our_files.items())
    assert not any(key.tobytes() in b"".join(our_files.values()) for key in chains[0]), "a block is its key, repeated"
    assert content(chains[0])[0, :16].tobytes() == chains[0][0].tobytes()
    folder, label = next((path.parent, path.name[:16]) for path in our_files)
    for path in set(pods.files()) - set(our_files):
        path.rename(folder / (label + path.name[16:]))
    ours = pods.start(*token_flags(tmp_path, "ours"))
    eventually(lambda: "damaged" in ours.trouble)
    assert (ours.whole(forged), ours.whole(chains)) == (0, 20)


def test_a_new_token_removes_what_the_old_one_has_sealed(pods, tmp_path):
    pod, chains = pods.start(*token_flags(tmp_path, "first")), prompts("old", 20)
    pod.save(chains)
    pod.push_out()
    old_files = set(pods.files())

    (tmp_path / "first").write_text("second")

    eventually(lambda: not old_files & set(pods.files()))
    pod.save(later := prompts("later", 20))
    assert (pod.whole(chains), pod.whole(later)) == (0, 20)


def test_another_models_files_are_left_alone_until_they_are_a_week_old(pods):
    def run(fingerprint, work):
        sidecar = pods.fleet.sidecar("--disk-dir", str(pods.volume), "--disk-size", "8Mi", size="1Mi")
        pods.fleet.wait_ready()
        with kvpool.connect(sidecar.socket, fingerprint=fingerprint, block_bytes=BLOCK) as pool:
            work(pool, sidecar)
        assert sidecar.stop() == 0

    def use_another_model(pool, sidecar):
        assert pool.load(hashes, bytearray(20 * BLOCK)) == 0
        assert (
            eventually(lambda: (disk := sidecar.get("/v1/classes")["disk"])["capacityBlocks"] and disk)["blocks"] == 0
        )

    hashes = hashes_of("prompt", 20)
    run("first", lambda pool, _: pool.save(hashes, bytes_of(hashes, BLOCK)))
    files = pods.files()
    run("second", use_another_model)
    assert pods.files() == files != []
    for path in files:
        os.utime(path, (0, time.time() - 8 * 86400))
    run("second", lambda *_: eventually(lambda: not pods.files()))


def test_a_disk_that_ends_with_the_pod_keeps_to_its_size_when_the_model_changes(pods):
    pod = pods.start("--disk-ephemeral", rows=128)
    pod.save(prompts("old", 30))
    pod.engine.close()
    pod.engine = pods.attach(pod.sidecar, block_bytes=BLOCK // 2)

    pod.save(prompts("new", 60))

    assert pod.disk["blocks"] == pod.disk["capacityBlocks"] > 128
    assert pods.bytes_used() <= pod.disk["size"]


def test_with_no_token_a_folder_that_others_can_write_is_not_used(pods):
    pod = pods.start()
    pod.save(chains := prompts("old", 5))
    pod.stop()
    pods.files()[0].parent.chmod(0o777)

    pod = pods.start()

    eventually(lambda: "must be this user's alone" in pod.trouble)
    assert pod.whole(chains) == 0
