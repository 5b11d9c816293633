"""Faults of a volume that need no root. `make chaos` has the others, under load."""

import time
from contextlib import contextmanager

import psutil

from harness.support import eventually
from tests.disk.pods import prompts

OLD, NEW = prompts("old", 20), prompts("new", 20)


@contextmanager
def no_room(pod):
    """Each of the daemon's writes to a file fails, as under a quota."""
    daemon = psutil.Process(pod.sidecar.daemon_pid())
    limits = daemon.rlimit(psutil.RLIMIT_FSIZE)
    daemon.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    yield
    daemon.rlimit(psutil.RLIMIT_FSIZE, limits)


def test_a_full_volume_is_named_until_it_has_room_again(pods):
    pod = pods.start()

    with no_room(pod):
        pod.save(OLD)
        assert "is full" in pod.trouble
        assert (pod.whole(OLD[-4:]), pods.files()) == (4, [])

    eventually(lambda: not pod.trouble, 15)
    pod.save(NEW)
    assert pod.whole(NEW) == 20


def test_a_disk_that_cannot_make_new_files_evicts_nothing(pods):
    pod = pods.start()
    pod.save(OLD)
    pod.push_out()
    folder = pods.files()[0].parent
    folder.rename(pods.volume / "moved")
    folder.touch()

    pod.save(NEW)

    assert "not writable" in pod.trouble
    assert pod.whole(OLD) == 20


def test_a_table_that_could_not_be_written_is_written_later(pods):
    pod = pods.start()
    pod.save(OLD)
    for path in pods.files():
        with path.open("r+b") as file:
            file.seek(-8192, 2)
            file.write(b"damage")
    time.sleep(1)
    before = pod.disk["blocks"]

    with no_room(pod):
        pod.whole(OLD[:8])
        time.sleep(2)
    time.sleep(2)
    left = pod.disk["blocks"]
    pod.kill()

    successor = pods.start()
    successor.engine.sync_directory()
    assert successor.disk["blocks"] == left < before


def test_a_file_that_cannot_be_opened_is_named_and_the_rest_of_the_disk_works(pods):
    pod = pods.start()
    pod.save(OLD)
    pod.stop()
    some = pods.files()[0]
    some.with_name(f"{some.name[:16]}.{'0' * 16}.blocks").symlink_to(some)

    pod = pods.start()
    pod.save(NEW)

    assert (pod.whole(OLD), pod.whole(NEW)) == (20, 20)
    assert "not writable" in pod.trouble


def test_a_reset_that_is_heard_late_voids_the_blocks_of_a_folder_that_cannot_be_written(pods, tmp_path):
    metaserver, away = pods.fleet.metaserver(), pods.start("--hand-over-seconds", "0")
    away.save(OLD)
    away.stop()
    other = pods.start(volume=tmp_path / "other")
    other.engine.reset()
    other.stop()
    metaserver.kill()
    metaserver.start()
    back = pods.start()
    eventually(lambda: back.disk["blocks"])
    (turn := pods.files()[0].with_name("turn")).unlink()
    turn.symlink_to("elsewhere")
    eventually(lambda: "not writable" in back.trouble)

    pods.start(volume=tmp_path / "other")

    eventually(lambda: back.disk["blocks"] == 0)


def test_a_reset_and_a_restart_do_not_renew_the_days_writes(pods):
    pod = pods.start(rate="10")
    pod.save(OLD + NEW)
    assert pod.disk["heldBack"]

    pod.engine.reset()
    pod.engine.sync_directory()
    pod.stop()

    successor = pods.start(rate="10")
    successor.save(NEW)
    assert successor.stats["diskWritten"] <= 1


def test_an_idle_sidecar_changes_nothing_on_its_volume(pods):
    def changed_at():
        return [path.stat().st_mtime_ns for path in sorted(pods.volume.rglob("*"))]

    pod = pods.start()
    eventually(lambda: pod.disk["capacityBlocks"])
    pod.engine.sync_directory()
    before = changed_at()

    time.sleep(3)

    assert changed_at() == before != []
