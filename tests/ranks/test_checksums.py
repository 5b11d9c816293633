"""A model's checksums tell any change of what it computes with, wherever the model keeps that."""

from types import SimpleNamespace

import pytest
import torch

from kvpool.engine.weights import checksums
from kvpool.engine.weights.checksums import ModelChecksums


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_WORDS", 4)
    model = torch.nn.Linear(5, 7, dtype=torch.bfloat16).requires_grad_(False)
    model.register_buffer("table", torch.arange(24.0).reshape(4, 6).t(), persistent=False)
    model.method = SimpleNamespace(derived=[torch.arange(40, dtype=torch.uint8)[1:]], scale=0.5, layer=model)
    model.odd_ones = torch.tensor(True), torch.empty(0, 3), torch.ones(4, 4)[:1, 1], torch.ones(2, device="meta")
    model.cache = torch.ones(8)
    return model


def checksums_of(model):
    cache = range(model.cache.data_ptr(), model.cache.data_ptr() + model.cache.nbytes)
    return ModelChecksums(model, skipped=[cache], follows=lambda value: isinstance(value, SimpleNamespace))


def test_equal_values_in_new_tensors_are_no_change_and_neither_is_the_cache(model):
    before = checksums_of(model)

    model.table = model.table.clone()
    model.cache.zero_()

    assert before.difference_from(model) is None


def test_each_bit_of_a_parameter_counts(model):
    before, data = checksums_of(model), model.weight.view(torch.uint8).view(-1)

    for byte in range(len(data)):
        data[byte] ^= 1 << byte % 8
        assert before.difference_from(model) == "/_parameters/weight"
        data[byte] ^= 1 << byte % 8


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda model: model.table.copy_(model.table.flip(0)), "/_buffers/table"),
        (lambda model: model.table.copy_(model.table.flip(1)), "/_buffers/table"),
        (lambda model: model.method.derived[0][-1].zero_(), "/method/derived/0"),
        (lambda model: model.method.derived.clear(), "/method/derived/0"),
        (lambda model: setattr(model.method, "scale", 1.0), "/method/scale"),
    ],
    ids=["words swapped", "pieces swapped", "a derived tensor", "a tensor gone", "a scale"],
)
def test_what_is_no_parameter_counts_too(model, change, path):
    before = checksums_of(model)

    change(model)

    assert before.difference_from(model) == path
