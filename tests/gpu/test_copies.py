"""Plans, byte for byte: in host memory, on a simulated GPU and on a real one. Needs torch and numpy alone."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from harness.gpu.copiers import copier_for
from harness.gpu.pools import Pool
from harness.gpu.simulator import IN_ANY_ORDER, IN_STREAM_ORDER, Gpu
from kvpool.engine.copies import host_copy, plan
from kvpool.engine.copies.device import CudaCopier
from kvpool.engine.copies.plan import Page, Planner

BLOCKS, SLOTS, LAYERS, PAGE = 40, 48, 4, 1536
SLOT_BYTES = 2 * LAYERS * PAGE
PIECE = 32 << 10  # no multiple of a page, so that some pages lie in two pieces
PIECES = SLOTS * SLOT_BYTES // PIECE

needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
PINNED_PIECES = {"not pinned": 0, "half pinned": PIECES // 2, "pinned": 2 * PIECES}
WAYS = [
    "host",
    *(f"simulated, {pinning}" for pinning in PINNED_PIECES),
    *(pytest.param(f"cuda, {pinning}", marks=needs_cuda) for pinning in PINNED_PIECES),
]


class Machine:
    def __init__(self, kind, pinning, simulator):
        self.device = torch.device("cuda:0" if kind == "cuda" else "cpu")
        self.simulator = simulator
        torch.zeros(1, device=self.device)  # which initialises CUDA
        self.copier = simulator.copier() if simulator else copier_for(self.device, PAGE)
        self.pool = Pool(SLOTS, SLOT_BYTES).fill_with_noise()
        if isinstance(self.copier, CudaCopier):
            asked = itertools.count()
            self.copier.pin(self.pool.mapping, lambda: next(asked) < PINNED_PIECES[pinning])

    def noise(self, *shape):
        with torch.inference_mode():  # as vLLM allocates
            return torch.randint(-128, 128, shape, dtype=torch.int8).to(self.device)

    def save(self, pages, layers, blocks, slots):
        self.on_a_copy_thread(self.copier.save, Planner([pages]).save([self.pool.move(layers, blocks, slots)]))

    def load(self, pages, layers, blocks, slots):
        job = Planner([pages]).load([self.pool.move(layers, blocks, slots)])
        self.on_a_copy_thread(self.copier.load, job, self.pool.mapping)

    def on_a_copy_thread(self, copy, *arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copy, *arguments, self.copier.mark()).result()

    def fill_behind_a_long_step(self, layers, value):
        """On a GPU, the fill is still queued on the engine's stream when this returns."""

        @torch.inference_mode()
        def fill():
            for layer in layers:
                layer.fill_(value)

        if self.simulator:
            self.simulator.compute.queue.append(fill)
            return
        if self.device.type == "cuda":
            fill()  # a kernel's first launch loads it, which can wait for the whole device
            with torch.inference_mode():
                for layer in layers:
                    layer.fill_(~value)
            torch.cuda._sleep(1 << 30)
        fill()
        assert self.device.type == "cpu" or not torch.cuda.current_stream().query()

    def read(self, layers):
        """Return the bytes that the engine's next step would see."""
        if self.simulator:
            self.simulator.compute.run_until(self.simulator.compute.done + len(self.simulator.compute.queue))
        return [layer.cpu().numpy().view(np.uint8).copy() for layer in layers]


@pytest.fixture(params=WAYS)
def machine(request, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", PIECE)
    kind, _, pinning = request.param.partition(", ")
    if kind == "simulated":
        with Gpu() as simulator:
            yield Machine(kind, pinning, simulator)
    else:
        yield Machine(kind, pinning, None)


LAYOUTS = {
    "a storage per layer": lambda noise: [noise(BLOCKS, PAGE) for _ in range(LAYERS)],  # CUDA's default
    "one storage": lambda noise: list(noise(LAYERS, BLOCKS, PAGE)),
    "layers within blocks": lambda noise: list(noise(BLOCKS, LAYERS, PAGE).unbind(1)),
    "padded pages": lambda noise: list(noise(LAYERS, BLOCKS, PAGE + 64)[:, :, :PAGE]),
    "layers in reverse": lambda noise: list(noise(LAYERS, BLOCKS, PAGE))[::-1],
    "uneven layers": lambda noise: (lambda t: [t[0], t[1], t[4], t[2]])(noise(5, BLOCKS, PAGE)),
    "odd and unequal sizes": lambda noise: [noise(BLOCKS, size) for size in (PAGE, 7, 1002)],
}


def pages_of(layers, rank=0, ranks=1):
    """Each layer's pages of all ranks lie side by side."""
    sizes = [layer.shape[1] for layer in layers]
    return [Page(ranks * sum(sizes[:at]) + rank * size, size) for at, size in enumerate(sizes)]


def scattered(seed):
    """Some neighbours in both, and the rest in no order."""
    random = np.random.default_rng(seed)
    blocks = np.r_[np.arange(8), 8 + random.permutation(BLOCKS - 8)[:25]]
    return blocks, np.r_[np.arange(8), 8 + random.permutation(SLOTS - 8)[:25]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
def test_a_save_and_a_load_move_their_own_bytes_and_no_others(machine, layout, rank, ranks):
    source, target = LAYOUTS[layout](machine.noise), LAYOUTS[layout](machine.noise)
    pages, (blocks, slots), (places, _) = pages_of(source, rank, ranks), scattered(1), scattered(2)
    expected_pool, expected_target = machine.pool.rows.copy(), machine.read(target)
    for page, saved, loaded in zip(pages, machine.read(source), expected_target, strict=True):
        expected_pool[slots, page.offset : page.offset + page.size] = loaded[places] = saved[blocks]

    machine.save(pages, source, blocks, slots)
    assert np.array_equal(machine.pool.rows, expected_pool)

    machine.load(pages, target, places, slots)
    assert all(map(np.array_equal, machine.read(target), expected_target))


def test_a_page_may_be_larger_than_several_pieces(machine):
    machine.pool = Pool(3, 4 * PIECE)
    if isinstance(machine.copier, CudaCopier):
        machine.copier.pin(machine.pool.mapping, lambda: True)
    source, target, numbers = [machine.noise(3, 3 * PIECE + 8)], [machine.noise(3, 3 * PIECE + 8)], np.arange(3)

    machine.save(pages_of(source), source, numbers, numbers[::-1])
    machine.load(pages_of(target), target, numbers, numbers[::-1])

    assert torch.equal(target[0], source[0])


def test_a_rank_saves_only_its_turn_of_the_layers_and_loads_them_all(machine):
    source, target = (LAYOUTS["a storage per layer"](machine.noise) for _ in range(2))
    (blocks, slots), pages = scattered(3), pages_of(source)
    turns = [[page._replace(saved_here=at % 2 == turn) for at, page in enumerate(pages)] for turn in range(3)]
    before = machine.pool.rows.copy()

    machine.save(turns[2], source, blocks, slots)  # more ranks than layers
    machine.save(turns[1], source, blocks, slots)
    assert np.array_equal(machine.pool.rows[:, :PAGE], before[:, :PAGE])

    machine.save(turns[0], source, blocks, slots)
    machine.load(turns[1], target, blocks, slots)
    assert all(torch.equal(loaded[blocks], saved[blocks]) for loaded, saved in zip(target, source, strict=True))


def test_zeroing_clears_the_named_blocks_only(machine):
    layers, (blocks, _) = LAYOUTS["padded pages"](machine.noise), scattered(4)
    machine.fill_behind_a_long_step(layers, 7)

    machine.on_a_copy_thread(machine.copier.zero, [(layers, blocks)])

    expected = np.full((BLOCKS, PAGE), 7)
    expected[blocks] = 0
    assert all(np.array_equal(layer, expected) for layer in machine.read(layers))


def test_a_save_follows_the_work_queued_before_it(machine):
    layers, (blocks, slots) = LAYOUTS["a storage per layer"](machine.noise), scattered(5)
    machine.fill_behind_a_long_step(layers, 7)

    machine.save(pages_of(layers), layers, blocks, slots)

    assert (machine.pool.rows[slots, : LAYERS * PAGE] == 7).all()


def test_a_load_follows_the_work_queued_before_it(machine):
    layers, (blocks, slots) = LAYOUTS["a storage per layer"](machine.noise), scattered(6)
    machine.fill_behind_a_long_step(layers, 0)  # as vLLM zeroes blocks for their last owner

    machine.load(pages_of(layers), layers, blocks, slots)

    loaded = np.hstack([layer[blocks] for layer in machine.read(layers)])
    assert np.array_equal(loaded, machine.pool.rows[slots, : LAYERS * PAGE])


@pytest.mark.parametrize("machine", ["simulated, pinned"], indirect=True)
def test_a_job_is_one_batch_however_many_groups_layers_and_blocks_it_has(machine):
    groups, (blocks, slots) = [LAYOUTS["a storage per layer"](machine.noise) for _ in range(2)], scattered(7)
    planner = Planner([pages_of(layers) for layers in groups])
    moves = [machine.pool.move(layers, blocks[at::2], slots[at::2], at) for at, layers in enumerate(groups)]

    machine.on_a_copy_thread(machine.copier.save, planner.save(moves))
    machine.on_a_copy_thread(machine.copier.load, planner.load(moves), machine.pool.mapping)

    # The device's cache is live, so a save must read it in the stream's order.
    assert [order for _, order in machine.simulator.batches] == [IN_STREAM_ORDER, IN_ANY_ORDER]
    assert np.array_equal(machine.pool.rows[slots[1], :PAGE], machine.read(groups[1])[0][blocks[1]])


@pytest.mark.parametrize("machine", ["simulated, pinned"], indirect=True)
def test_a_copy_that_fails_midway_raises_only_once_its_stream_is_idle(machine, monkeypatch):
    layers, (blocks, slots) = LAYOUTS["a storage per layer"](machine.noise), scattered(8)
    queue, streams = machine.copier.kernels.save, []

    def queue_and_fail(job):
        queue(job)
        streams.append(torch.cuda.current_stream())
        raise RuntimeError("midway")

    monkeypatch.setattr(machine.copier.kernels, "save", queue_and_fail)

    with pytest.raises(RuntimeError, match="midway"):
        machine.save(pages_of(layers), layers, blocks, slots)

    assert not streams[0].queue


@pytest.mark.parametrize("machine", [pytest.param("cuda, pinned", marks=needs_cuda)], indirect=True)
def test_a_copy_takes_no_device_memory_for_staging_and_sleeps_while_it_waits(machine):
    layers, (blocks, slots) = LAYOUTS["a storage per layer"](machine.noise), scattered(9)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    machine.copier = copier_for(machine.device, PAGE)
    machine.fill_behind_a_long_step(layers, 7)
    clock, processor = time.monotonic(), time.process_time()

    machine.save(pages_of(layers), layers, blocks, slots)

    assert time.process_time() - processor < (time.monotonic() - clock) / 2
    assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize("machine", [pytest.param("cuda, not pinned", marks=needs_cuda)], indirect=True)
def test_pinning_spoils_no_capture_of_a_graph(machine):
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=machine.device).add_(1)

    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as thread:
        thread.submit(machine.copier.pin, machine.pool.mapping, lambda: True).result()
        counter.add_(1)
    graph.replay()

    assert counter.item() == 2
    assert machine.copier._pinner.pinned_end(machine.pool.mapping) > machine.pool.rows[-1].ctypes.data


@pytest.mark.parametrize("machine", ["host"], indirect=True)
def test_the_host_copies_a_blocks_layers_in_one_call(machine, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", 1 << 62)
    layers, (blocks, slots) = LAYOUTS["one storage"](machine.noise), scattered(10)

    job = Planner([pages_of(layers)]).load([machine.pool.move(layers, blocks, slots)])

    assert [end - first for first, end in host_copy.even_runs(job)] == [LAYERS] * len(blocks)
