"""Give sidecars under load a sick disk, each case on a new pod with an empty volume, several at a time.

A case returns what it has measured. The first sidecar is the peer of all, and its disk stays healthy.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue

import psutil

from harness.support import eventually
from kvpool.protocol.layout import PAGE_BYTES
from kvpool_common.api.defaults import DAY_SECONDS
from kvpool_sidecar.disk.format import disk_size_for
from tests.chaos.audit import audit
from tests.chaos.board import BLOCK_BYTES
from tests.chaos.patient import HAND_OVER_SECONDS, LENGTH, Patient
from tests.chaos.rig import DISK_ROWS, SLOTS, running_rig
from tests.chaos.volumes import Device, Folder, cut_short, flip_bits, mounted

_SLOW_RATE, _STUCK_RATE = 512 << 10, 2  # bytes a second. At the second, one page takes half an hour.
_SMALL_ROWS = 256
_KILLS = 8
_MAY_LOSE_SECONDS = 1  # of the writes before a kill
_AT_ONCE = 3


def _suffer(patient, fault, cause, *, beside=()):
    """Return chains that were on the disk before, and that nobody has asked for since."""
    chains = patient.stock(12)
    patient.check_hits(chains[:2])
    patient.check_healthy()
    asked, untouched = chains[2:8], chains[8:]
    with fault:
        patient.wait_until_named(cause, meanwhile=lambda: patient.work(asked), beside=beside)
        patient.work(asked)
        patient.check_no_lease()
    return untouched


def _reset_during(patient, fault):
    """Also shows that the disk has recovered: it takes blocks, and gives them here and at the peer."""
    patient.wait_for_adoptions()
    chains = patient.stock(4)
    patient.check_hits(chains[:2])
    with fault:
        patient.reset()
        _check_gone(patient, chains[2:])
    patient.local.wait_for_the_disk()
    _check_gone(patient, chains[2:])


def _check_gone(patient, chains):
    loaded = [probe.loaded(chain) for probe in (patient.local, patient.remote) for chain in chains]
    assert not any(loaded), "blocks from before a reset came back"


@contextmanager
def _once(harm):
    """For a fault that has no end."""
    harm()
    yield


def full(patient):
    _suffer(patient, patient.volume.full(), "full")
    patient.wait_until_unnamed("full")
    _reset_during(patient, patient.volume.full())


def not_writable(patient):
    patient.check_hits(_suffer(patient, patient.volume.immutable(), "not writable"))
    _reset_during(patient, patient.volume.immutable())
    patient.check_hits(patient.stock(2))
    patient.wait_until_unnamed("not writable")


def read_only_from_the_start(patient):
    chains = patient.stock()
    patient.stop()
    with patient.volume.read_only():
        patient.start()
        patient.wait_until_named("not writable", meanwhile=lambda: patient.work(chains))
    patient.check_hits(chains)
    patient.check_hits(patient.stock(2))


def slow(patient):
    patient.check_hits(_suffer(patient, patient.volume.throttled(_SLOW_RATE), "too slow", beside=["stuck"]))
    _reset_during(patient, patient.volume.throttled(_SLOW_RATE))
    return _stop_during(patient, patient.volume.throttled(_SLOW_RATE))


def stuck(patient):
    patient.check_hits(_suffer(patient, patient.volume.throttled(_STUCK_RATE), "stuck", beside=["too slow"]))
    patient.wait_until_unnamed("stuck")
    _reset_during(patient, patient.volume.throttled(_STUCK_RATE))
    return _stop_during(patient, patient.volume.throttled(_STUCK_RATE))


def _stop_during(patient, fault):
    patient.save(SLOTS // LENGTH)
    daemon = psutil.Process(patient.sidecar.daemon_pid())
    with fault:
        for _ in range(SLOTS // LENGTH):
            patient.local.save_new()
        seconds = patient.stop()
    eventually(lambda: not daemon.is_running() or daemon.num_threads() == 1)
    return f"SIGTERM ended it in {seconds:.1f} s"


def killed_while_stuck(patient):
    chains, daemon = patient.stock(), psutil.Process(patient.sidecar.daemon_pid())
    time.sleep(_MAY_LOSE_SECONDS)
    with patient.volume.throttled(_STUCK_RATE):
        patient.work(chains)
        daemon.kill()
        eventually(lambda: "the kernel holds it" in patient.sidecar.log())
    began = time.monotonic()
    eventually(lambda: not daemon.is_running() and patient.sidecar.is_ready(), 60)
    seconds = time.monotonic() - began
    patient.check_hits(chains)
    return f"it was back {seconds:.1f} s after the disk"


def files_cut_short(patient):
    def cut():
        for file in patient.volume.files():
            cut_short(file)

    # A block that is read before the upkeep has seen the cut counts as damaged.
    _suffer(patient, _once(cut), "cut short", beside=["damaged"])
    _reset_during(patient, _once(cut))


def damaged(patient):
    def damage():
        for file in patient.volume.files():
            flip_bits(file, range(3 * PAGE_BYTES, file.stat().st_size, 3 * BLOCK_BYTES))

    _suffer(patient, _once(damage), "damaged")
    _reset_during(patient, _once(damage))


def torn_by_a_kill(patient):
    """The disk is filled first, so each write replaces a block that its table lists until a moment later."""
    for kills in range(1, _KILLS + 1):
        chains = patient.save((DISK_ROWS + SLOTS) // LENGTH)
        patient.check_healthy()
        time.sleep(_MAY_LOSE_SECONDS)
        chains += _kill_in_mid_write(patient)
        patient.start()
        loaded = patient.load(chains)
        assert loaded, "the kill lost the whole disk"
        if torn := patient.status["stats"]["diskDamaged"]:
            patient.wait_until_named("damaged")
            patient.check_no_lease()
            patient.check_hits(patient.stock(2))
            return f"{torn} blocks were torn, at kill {kills}"
    raise AssertionError(f"none of {_KILLS} kills came in the middle of a write")


def _kill_in_mid_write(patient):
    daemon, chains = psutil.Process(patient.sidecar.daemon_pid()), []
    enough = daemon.io_counters().write_chars + 4 * LENGTH * BLOCK_BYTES
    while daemon.io_counters().write_chars < enough:
        chains.append(patient.local.save_new())
    daemon.kill()
    patient.sidecar.kill()
    return chains


def write_rate(patient):
    """Three pods in turn each have more to write than the day's allowance, and the second begins after a reset."""
    allowance = 32 << 20
    patient.wait_for_adoptions()
    patient.sidecar.kill()
    patient.volume.empty()
    before = patient.volume.written_bytes()
    for pod in range(3):
        patient.start(rate=allowance // DAY_SECONDS)
        while not patient.status["disk"]["heldBack"]:
            patient.save(4)
        assert "writeRate" in patient.status["notices"]["diskWriteRate"]
        patient.check_healthy()
        if pod == 0:
            patient.reset()
            patient.local.wait_for_the_disk()
        patient.stop()
    share = (patient.volume.written_bytes() - before) / allowance
    assert 0.95 < share < 1.1, f"the device wrote {share:.0%} of the allowance"
    return f"the device wrote {share:.1%} of the allowance"


def another_size(patient):
    def restart(rows):
        patient.stop()
        patient.start(rows=rows)
        used = sum(file.stat().st_size for file in patient.volume.files())
        assert used <= disk_size_for(rows, BLOCK_BYTES), f"a disk of {rows} blocks takes {used} bytes"
        return patient.status["disk"]["blocks"]

    with patient.load_at_rest():  # or new blocks would take the place of those that are counted
        chains = patient.stock(DISK_ROWS // LENGTH // 2)
        before = restart(DISK_ROWS * 3 // 2)
        patient.check_hits(chains)
        kept = restart(_SMALL_ROWS)
        assert kept >= 0.9 * _SMALL_ROWS, f"a disk of {_SMALL_ROWS} blocks kept {kept}"
        assert patient.load(chains), "none of the blocks that were kept loads"
    patient.check_healthy()
    return f"a larger disk lost no prompt, and one sized for {_SMALL_ROWS} blocks kept {kept} of {before}"


def no_direct_io(patient):
    """ramfs has neither that nor `fallocate`, and does not say how large it is."""
    patient.sidecar.kill()
    with mounted(patient.volume.path, "-t", "ramfs", "ramfs"):
        patient.start()
        chains = patient.stock()
        patient.check_hits(chains[:4])
        patient.stop()
        patient.start()
        patient.check_hits(chains[4:])
        patient.check_healthy()
        patient.sidecar.kill()


def page_cache(patient):
    patient.check_hits(patient.stock(32))
    cached, written = patient.volume.cached_bytes(), patient.status["stats"]["diskWritten"] * BLOCK_BYTES
    assert cached < written / 100, f"the page cache has {cached} bytes of the disk's files"
    return f"it has {cached} bytes of the {written >> 20} MiB written"


# The longest come first. A short run has only the seven faults.
_FAULTS = [not_writable, stuck, slow, torn_by_a_kill, full, files_cut_short, damaged]
CASES = [*_FAULTS, killed_while_stuck, read_only_from_the_start, write_rate, another_size, no_direct_io, page_cache]
_WITHOUT_ROOT = [torn_by_a_kill, files_cut_short, damaged, another_size]
_ADOPTING = [torn_by_a_kill, read_only_from_the_start, another_size, no_direct_io]


def _run_case(rig, idle, case):
    patient, name, began = idle.get(), case.__name__.replace("_", " "), time.monotonic()
    try:
        rig.note(f"{name} at {patient.sidecar.name}")
        patient.sidecar.kill()
        patient.volume.empty()
        patient.start()
        measured = case(patient)
        rig.check_the_load()
        print(f"  {name}, in {time.monotonic() - began:.0f} s: {measured or 'all held'}", flush=True)
    finally:
        idle.put(patient)


def _run_all(rig, patients, cases):
    """A reset at any pod voids what the others adopt later. So the cases that adopt go first, and resets wait."""
    idle, threads = SimpleQueue(), ThreadPoolExecutor(len(patients))
    for patient in patients:
        idle.put(patient)
    try:
        adopting = [threads.submit(_run_case, rig, idle, case) for case in cases if case in _ADOPTING]
        for patient in patients:
            patient.wait_for_adoptions = partial(wait, adopting)
        others = [threads.submit(_run_case, rig, idle, case) for case in cases if case not in _ADOPTING]
        for run in as_completed([*adopting, *others]):
            run.result()
    finally:
        threads.shutdown(cancel_futures=True)
    for patient in patients:
        if not patient.sidecar.running:
            patient.start()


def run_disk_faults(*, seed, count):
    started, is_root = time.monotonic(), os.geteuid() == 0
    cases = [CASES[number % len(CASES)] for number in range(count)]
    if not is_root:
        cases = [case for case in cases if case in _WITHOUT_ROOT]
        print("Disks that are full, slow, stuck or not writable need root, and are left out.")
    flags = ("--hand-over-seconds", str(HAND_OVER_SECONDS))
    options = {"sidecars": 1 + _AT_ONCE, "policy": "keeper", "seed": seed, "flags": flags, "on_loopback": True}
    with running_rig(f"{len(cases)} disk cases", **options) as rig, ExitStack() as volumes:
        peer, *nodes = rig.sidecars
        for part in (rig.metaserver, peer, *rig.clients):
            part.start()
        patients = []
        for node in nodes:
            path = rig.folder / f"volume-of-{node.daemon.name}"
            volume = volumes.enter_context(Device.made_at(path)) if is_root else Folder(path)
            volumes.callback(node.kill)
            patients.append(Patient(rig, node, volume, peer))
        _run_all(rig, patients, cases)
        for patient in patients:
            patient.close()
        assert "disk" not in (notices := peer.daemon.get("/v1/status")["notices"]), f"the healthy peer says {notices}"
        audit(rig)
        print(
            f"{len(cases)} disk cases in {time.monotonic() - started:.0f} s, whose longest call took "
            f"{max(patient.longest_call for patient in patients):.1f} s. Beside them, {rig.describe_the_load()}"
        )
