"""Each rank gets its own KV heads back, whichever tensor parallel size saved them."""

import pytest

from harness.gpu.pools import Pool
from harness.gpu.rank import Rank, model

BLOCKS, SLOTS = [5, 2, 3, 0], [1, 3, 2, 0]
MODELS = {
    "one number of heads": ([4, 4, 4], {}),
    "a draft layer with more heads": ([4, 4, 8], {"draft": model(8)}),
    "a draft layer with fewer heads": ([8, 8, 2], {"draft": model(2)}),
    "layers that differ": ([8, 2, 4], {"target": model([8, 2, 4])}),
}


def engine(heads, ranks, **models):
    return [Rank(heads, rank=rank, ranks=ranks, **models) for rank in range(ranks)]


def contents(heads, rank, ranks):
    """Yield (layer, block, head on this rank, a number that names all three over all ranks), as vLLM shards heads."""
    for layer, count in enumerate(heads):
        for head in range(max(1, count // ranks)):
            for place, block in enumerate(BLOCKS):
                yield layer, block, head, 1 + (layer * len(BLOCKS) + place) * 8 + rank * count // ranks + head


def wrong_heads_after_a_hit(heads, saving, loading):
    pool, wrong = Pool(len(SLOTS), saving[0].part.min_slot_bytes), []
    for number, rank in enumerate(saving):
        for layer, block, head, value in contents(heads, number, len(saving)):
            rank.tensors[layer][block, head] = value
        with rank.attach(pool):
            assert rank.save(BLOCKS, rank.transfer(SLOTS))
    for number, rank in enumerate(loading):
        for tensor in rank.tensors:
            tensor.zero_()
        with rank.attach(pool):
            assert rank.load(BLOCKS, rank.transfer(SLOTS))
        for layer, block, head, value in contents(heads, number, len(loading)):
            if (rank.tensors[layer][block, head] != value).any():
                wrong.append(f"rank {number}, layer {layer}, block {block}")
    return wrong


@pytest.mark.parametrize(("savers", "loaders"), [(8, 8), (8, 1), (2, 8), (4, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_unequal_sizes_share_and_each_rank_loads_its_own_heads(name, savers, loaders):
    heads, models = MODELS[name]
    saving, loading = engine(heads, savers, **models), engine(heads, loaders, **models)

    assert wrong_heads_after_a_hit(heads, saving, loading) == []
    assert (
        len({(rank.part.portable, rank.part.description, rank.part.min_slot_bytes) for rank in saving + loading}) == 1
    )
    assert saving[0].part.min_slot_bytes == sum(heads) * saving[0].tensors[0][0, 0].nbytes, "each head is stored once"


def test_window_layers_with_more_heads_than_vllm_counts_keep_them():
    ranks = engine([4, 8], 8, target=model(4, swa_num_key_value_heads=8))

    assert wrong_heads_after_a_hit([4, 8], ranks, ranks) == []


def test_pages_that_vllm_does_not_certify_lie_in_rank_order():
    ranks = engine([4, 8], 2)  # the second layer contradicts the configuration

    assert not ranks[0].part.portable
    assert wrong_heads_after_a_hit([4, 8], ranks, ranks) == []


@pytest.mark.parametrize("ranks", [8, 3], ids=["portable", "not portable"])
def test_the_description_names_each_layers_heads(ranks):
    few, many = (Rank([4, heads], ranks=ranks, draft=model(heads)).part for heads in (2, 4))

    assert [page.size for page in few.pages] == [page.size for page in many.pages]
    assert few.description != many.description
