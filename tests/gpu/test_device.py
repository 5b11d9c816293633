"""The device copy, byte for byte. Needs torch and numpy alone. The cases marked `gpu` need a CUDA device too."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvpool._mapping import Mapping
from kvpool.vllm.device import DirectCopier, Move, Pages, StagedCopier, extents, pin

BLOCKS, SLOTS, LAYERS, PAGE = 40, 48, 4, 1536
SLOT_BYTES = 2 * LAYERS * PAGE
PIECE = 64 << 10  # no multiple of a slot, so that some slots span two pieces

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(params=["cpu direct", "cpu staged", pytest.param("cuda staged", marks=needs_cuda)])
def way(request):
    return request.param.split()


@pytest.fixture
def device(way):
    return torch.device("cuda:0" if way[0] == "cuda" else "cpu")


@pytest.fixture
def copier(way, device):
    if way[1] == "direct":
        return DirectCopier()
    return StagedCopier(device, SLOT_BYTES, staging_bytes=5 * SLOT_BYTES, piece_bytes=PIECE)


@pytest.fixture
def pool(device):
    fd = os.memfd_create("pool")
    os.ftruncate(fd, SLOTS * SLOT_BYTES)
    mapping = Mapping(fd, SLOTS * SLOT_BYTES)
    os.close(fd)
    if device.type == "cuda":
        pin(mapping, threading.Event(), device, PIECE)
        assert torch.from_numpy(mapping.memory).is_pinned()
    mapping.memory[:] = np.random.default_rng(0).integers(0, 256, len(mapping.memory), np.uint8)
    yield mapping.memory.reshape(SLOTS, SLOT_BYTES)  # noqa: PT022 (the pins last as long as `mapping`)


def noise(device, *shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


LAYOUTS = {
    "one allocation": lambda device: list(noise(device, LAYERS, BLOCKS, PAGE)),
    "one allocation per layer": lambda device: [noise(device, BLOCKS, PAGE) for _ in range(LAYERS)],
    "layers within blocks": lambda device: list(noise(device, BLOCKS, LAYERS, PAGE).unbind(1)),
    "padded pages": lambda device: list(noise(device, LAYERS, BLOCKS, PAGE + 64)[:, :, :PAGE]),
    "uneven layers": lambda device: (lambda t: [t[0], t[1], t[4], t[2]])(noise(device, 5, BLOCKS, PAGE)),
    "odd and unequal sizes": lambda device: [noise(device, BLOCKS, size) for size in (PAGE, 6, 1002)],
}


def on_host(layers):
    return [layer.cpu().numpy().view(np.uint8).copy() for layer in layers]


def slot_image(layers, block, stripes):
    cut = [np.split(layer[block], stripes) for layer in layers]
    return np.concatenate([page[stripe] for stripe in range(stripes) for page in cut])


def scattered(seed):
    """Some neighbours in both, and the rest in no order."""
    random = np.random.default_rng(seed)
    blocks = np.r_[np.arange(8), 8 + random.permutation(BLOCKS - 8)[:15]]
    return blocks, np.r_[np.arange(8), 8 + random.permutation(SLOTS - 8)[:15]]


def on_another_thread(copy, *args):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copy, *args).result()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("stripes", "offset"), [(1, 0), (2, LAYERS * PAGE)])
def test_a_save_and_a_load_move_their_own_bytes_and_no_others(copier, device, pool, layout, stripes, offset):
    with torch.inference_mode():  # as vLLM allocates
        source, target = LAYOUTS[layout](device), LAYOUTS[layout](device)
    pages, (blocks, slots), (places, _) = Pages(source, stripes), scattered(1), scattered(2)
    expected_pool, expected_target, saved = pool.copy(), on_host(target), on_host(source)
    for block, slot, place in zip(blocks, slots, places, strict=True):
        expected_pool[slot, offset : offset + pages.width] = slot_image(saved, block, stripes)
        for layer, page in zip(expected_target, saved, strict=True):
            layer[place] = page[block]

    on_another_thread(copier.save, pool, [Move(pages, blocks, slots, offset)], copier.mark())
    assert np.array_equal(pool, expected_pool)

    on_another_thread(copier.load, pool, [Move(Pages(target, stripes), places, slots, offset)], copier.mark())
    assert all(map(np.array_equal, on_host(target), expected_target))


def test_two_ranks_fill_a_slot_as_one_rank_would(copier, device, pool):
    whole, (blocks, slots) = noise(device, LAYERS, BLOCKS, 2 * PAGE), scattered(3)
    for rank, shard in enumerate(whole.chunk(2, dim=2)):
        pages = Pages(list(shard.contiguous()), stripes=2)
        copier.save(pool, [Move(pages, blocks, slots, rank * pages.width)], copier.mark())

    loaded = torch.zeros_like(whole)
    copier.load(pool, [Move(Pages(list(loaded), stripes=4), blocks, slots)], copier.mark())

    assert torch.equal(loaded[:, blocks], whole[:, blocks])


def test_zeroing_clears_the_named_blocks_only(copier, device):
    layers, (blocks, slots) = LAYOUTS["padded pages"](device), scattered(4)
    expected = on_host(layers)
    for layer in expected:
        layer[blocks] = 0

    on_another_thread(copier.zero, [Move(Pages(layers, stripes=2), blocks, slots)], copier.mark())

    assert all(map(np.array_equal, on_host(layers), expected))


def test_a_save_follows_the_work_queued_before_it(copier, device, pool):
    cache, (blocks, slots) = noise(device, LAYERS, BLOCKS, PAGE), scattered(5)
    if device.type == "cuda":
        torch.cuda._sleep(1 << 29)  # the fill below is then still queued when the save begins
    cache.fill_(7)

    on_another_thread(copier.save, pool, [Move(Pages(list(cache)), blocks, slots)], copier.mark())

    assert (pool[slots, : LAYERS * PAGE] == 7).all()


def test_layers_of_one_allocation_need_one_kernel():
    assert len(Pages(LAYOUTS["one allocation"]("cpu")).slabs) == 1


def test_copies_join_neighbours_and_stop_at_the_edge_of_a_pinned_piece():
    addresses = np.array([40, 70, 100, 190, 500])

    assert list(extents(addresses, 30, piece_bytes=100)) == [(40, 60), (100, 30), (190, 10), (200, 20), (500, 30)]
