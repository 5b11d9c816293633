import pytest

from kvpool_sidecar.storage.capacity import MemoryLimits, NotEnoughMemory

MIB = 1 << 20
AMPLE = MemoryLimits(huge_page=0, memory_limit=None, pool_limit=None, free_pages=8192 * MIB, free_in_folder=None)


@pytest.mark.parametrize(
    ("room", "message"),
    [
        ({"huge_page": 2 * MIB, "pool_limit": 512 * MIB}, "1024 MiB of hugepages but this container may use 512 MiB"),
        ({"huge_page": 2 * MIB, "free_pages": 2 * MIB}, "1024 MiB of hugepages but this machine has 2 MiB"),
        ({"memory_limit": 1100 * MIB}, "1024 MiB of memory and the sidecar 160 MiB .* limit is 1100 MiB"),
        ({"free_in_folder": 64 * MIB}, "1024 MiB of memory but its folder has room for 64 MiB"),
    ],
)
def test_a_pool_that_does_not_fit_is_told_the_sizes_and_the_cure(room, message):
    with pytest.raises(NotEnoughMemory, match=f"{message}.* or lower the pool's size"):
        AMPLE._replace(**room).require(1024 * MIB, allocated=0)


def test_a_restart_needs_no_room_for_the_pages_that_it_already_has():
    room = AMPLE._replace(free_pages=0, free_in_folder=0)

    room.require(1024 * MIB, allocated=1024 * MIB)
    with pytest.raises(NotEnoughMemory):
        room.require(1024 * MIB, allocated=1023 * MIB)


def test_hugepages_do_not_count_against_the_memory_limit():
    room = AMPLE._replace(memory_limit=1500 * MIB)

    assert room._replace(huge_page=2 * MIB).beside_pool(1024 * MIB) - room.beside_pool(1024 * MIB) == 1024 * MIB


def test_where_hugepages_count_as_memory_the_cure_is_a_limit_that_holds_them():
    room = AMPLE._replace(huge_page=2 * MIB, memory_limit=392 * MIB, hugepages_are_memory=True)

    with pytest.raises(NotEnoughMemory, match=r"memory_hugetlb_accounting.*limits.memory\) to 1416Mi"):
        room.require(1024 * MIB, allocated=0)
    room._replace(memory_limit=1416 * MIB).require(1024 * MIB, allocated=0)
