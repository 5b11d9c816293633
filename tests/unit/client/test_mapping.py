"""A grant holds only while the pool's id and its slots' generations are those that it names."""

import dataclasses
import os

import numpy as np
import pytest

from kvpool.protocol.layout import Header, size_for
from kvpool.session.mapping import Grant, Mapping

HEADER = Header(pool_id=7, size=size_for(4, 64), block_bytes=64, slots=4, boot_id=bytes(16))
GRANT = Grant(1, HEADER.pool_id, 2, np.array([3, 1]), np.zeros(2, np.uint64), np.array([], np.intp))


@pytest.fixture
def mapping():
    with open(os.memfd_create("pool"), "wb") as file:
        file.truncate(HEADER.size)
        mapping = Mapping(file.fileno(), HEADER.size)
    HEADER.write(mapping.memory)
    return mapping


def holds(mapping, grant=GRANT):
    held = mapping.blocks(grant) is not None
    assert (mapping.addresses(grant, grant.slots, 64) is not None) == held
    return held


def test_a_grant_gives_the_slots_of_the_file_and_their_addresses(mapping):
    in_file = HEADER.blocks(mapping.memory)
    in_file[3] = 9

    assert np.array_equal(mapping.blocks(GRANT), in_file)
    assert mapping.addresses(GRANT, np.array([1, 3]), 64).tolist() == [in_file[1].ctypes.data, in_file[3].ctypes.data]


@pytest.mark.parametrize(("slot", "held"), [(0, True), (1, False), (3, False)])
def test_a_grant_stops_holding_when_one_of_its_slots_is_written_again(mapping, slot, held):
    assert holds(mapping)

    HEADER.table(mapping.memory).generations[slot] += 1

    assert holds(mapping) == held


def test_a_new_carving_ends_the_old_grants_and_its_own_have_its_slots(mapping):
    assert holds(mapping)

    dataclasses.replace(HEADER, pool_id=8, block_bytes=32).write(mapping.memory)

    assert not holds(mapping)
    assert mapping.blocks(dataclasses.replace(GRANT, pool_id=8)).shape == (4, 32)


def test_no_grant_holds_under_a_damaged_header(mapping):
    mapping.memory[0] ^= 1

    assert not holds(mapping)


def test_no_grant_holds_in_a_pool_of_another_size_than_was_mapped(mapping):
    dataclasses.replace(HEADER, size=2 * HEADER.size).write(mapping.memory)

    assert not holds(mapping)


def test_there_are_no_addresses_for_slots_of_another_size_or_outside_the_grant(mapping):
    assert mapping.addresses(GRANT, GRANT.slots, 32) is None

    with pytest.raises(ValueError, match="does not cover"):
        mapping.addresses(GRANT, np.array([1, 2]), 64)
