import numpy as np
import pytest

from kvpool.protocol.keys import MAX_KEYS, KeyMaker, distinct, leading, unpack_keys
from kvpool.protocol.layout import size_for, slots_in


def test_keys_are_those_of_the_released_format():
    key = KeyMaker("llama-8b/bf16", 2 << 20).derive_each([bytes(range(32))])

    assert key.tobytes().hex() == "4960ba5dacf58680a730fd1063fca1d4"


@pytest.mark.parametrize("length", [16, 17, 19, 32, 36, 100])
def test_every_bit_of_a_hash_counts(length):
    hashes = [bytes(length)] + [(1 << bit).to_bytes(length) for bit in range(8 * length)]

    keys = KeyMaker("m", 1).derive_each(hashes)

    assert len(set(keys[:, 0].tolist())) == len(set(keys[:, 1].tolist())) == len(hashes)


def test_fingerprint_block_size_and_hash_length_each_change_the_key():
    cases = [("a", 1, 17), ("b", 1, 17), ("a", 2, 17), ("a", 1, 18)]

    keys = {KeyMaker(name, size).derive_each([bytes(length)]).tobytes() for name, size, length in cases}

    assert len(keys) == len(cases)


def test_only_whole_keys_count_as_repeats():
    keys = np.array([[1, 2], [1, 3], [4, 2]], np.uint64)

    assert distinct(keys) is keys
    assert distinct(keys[[2, 0, 2, 1, 0]]).tolist() == [[4, 2], [1, 2], [1, 3]]


@pytest.mark.parametrize(("mask", "count"), [([], 0), ([0, 1], 0), ([1, 1, 0, 1], 2), ([1, 1], 2)])
def test_leading_stops_at_the_first_gap(mask, count):
    assert leading(np.array(mask, bool)) == count


@pytest.mark.parametrize(("size", "cause"), [(17, "16 bytes each"), (16 * (MAX_KEYS + 1), "limit")])
def test_packed_keys_are_whole_and_bounded(size, cause):
    with pytest.raises(ValueError, match=cause):
        unpack_keys(bytes(size))


@pytest.mark.parametrize("block_bytes", [1, 64, 4096, 65537, 2 << 20])
@pytest.mark.parametrize("slots", [1, 110, 111, 100_000])
def test_a_file_holds_as_many_slots_as_fit(slots, block_bytes):
    size = size_for(slots, block_bytes)

    assert slots_in(size, block_bytes) == slots
    assert slots_in(size - 1, block_bytes) == slots - 1
