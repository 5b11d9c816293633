"""What the sidecar reads from its cgroups, laid out as the kernel does, and what it makes of that."""

from types import SimpleNamespace

import pytest

from kvpool_sidecar.shortages import SAMPLE_SECONDS, SHOWN_SECONDS, Shortages
from kvpool_sidecar.storage.cgroups import Cgroups

VERSION_1 = {
    "proc/self/cgroup": "4:memory:/pod/ours\n2:cpu,cpuacct:/pod/ours\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",  # a container sees its own group at the top
    "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.stat": "nr_periods 9\nnr_throttled 5\nthrottled_time 1500000000\n",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/ours\n",
    "sys/fs/cgroup/pod/memory.max": "4096\n",
    "sys/fs/cgroup/pod/memory.events": "oom_kill 9\n",
    "sys/fs/cgroup/pod/ours/memory.max": "max\n",
    "sys/fs/cgroup/pod/ours/memory.events": "oom 3\noom_kill 2\n",
    "sys/fs/cgroup/pod/ours/cpu.stat": "usage_usec 7\nnr_throttled 5\nthrottled_usec 1500000\n",
}


def cgroups_of(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Cgroups(root)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_either_version_is_read(tmp_path, files):
    cgroups = cgroups_of(tmp_path, files)

    assert (cgroups.limit("memory", "memory"), cgroups.oom_kills(), cgroups.throttled_seconds()) == (4096, 2, 1.5)


@pytest.mark.parametrize(("flags", "counts"), [("ro,nsdelegate,memory_hugetlb_accounting", True), ("ro", False)])
def test_the_mount_says_whether_hugepages_count_as_memory(tmp_path, flags, counts):
    mounts = f"proc /proc proc rw 0 0\ncgroup /sys/fs/cgroup cgroup2 {flags} 0 0\n"

    assert cgroups_of(tmp_path, {"proc/self/mounts": mounts}).counts_hugepages_as_memory() is counts


def notices(*, seconds, throttled=lambda now: 0, kills=0, owns_cgroup=True):
    now = 0
    shortages = Shortages(
        SimpleNamespace(throttled_seconds=lambda: throttled(now), oom_kills=lambda: kills), owns_cgroup=owns_cgroup
    )
    while now <= seconds:
        shortages.observe(now)
        now += SAMPLE_SECONDS
    return bool(shortages.of_cpu), bool(shortages.of_memory)


def test_a_throttled_start_or_a_little_throttling_is_no_shortage():
    assert notices(seconds=300, throttled=lambda now: 20 + now / 100) == (False, False)


@pytest.mark.parametrize(("seconds", "shown"), [(10, True), (SHOWN_SECONDS - 1, True), (SHOWN_SECONDS + 70, False)])
def test_a_throttled_burst_and_a_kill_are_shown_for_a_while(seconds, shown):
    assert notices(seconds=seconds, throttled=lambda now: min(now, 10) / 2, kills=1) == (shown, shown)


def test_a_kill_in_a_shared_cgroup_may_be_anybodys():
    assert notices(seconds=10, kills=1, owns_cgroup=False) == (False, False)
