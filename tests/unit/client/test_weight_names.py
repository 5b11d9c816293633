"""A folder of weights is named by its bytes, and weights that nothing names are refused."""

import functools

import pytest

from kvpool.engine.stand_down import Unsupported
from kvpool.engine.weights import naming

identify = functools.partial(naming.identify, socket_path="/dev/null/socket")  # beside which no record can lie


def source(place, **changes):
    return naming.WeightSource(str(place), None, "auto", {}, None, (0,), None)._replace(**changes)


def folder(path, weights=b"weights", **others):
    path.mkdir(exist_ok=True)
    for name, content in {"model.safetensors": weights, **others}.items():
        (path / name).write_bytes(content)
    return source(path)


def name_of(model):
    return identify([model], earlier_stamp=naming.stamp([model]), stamped_before_loading=True)


def test_a_folder_is_named_by_its_weights_and_not_by_its_path_or_its_tokenizer(tmp_path):
    original = name_of(folder(tmp_path / "original"))

    assert name_of(folder(tmp_path / "copy", **{"tokenizer.json": b"{}"})) == original
    assert name_of(folder(tmp_path / "tuned", b"weightz")) != original


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"commit": "abc"}, {"commit": "def"}),
        ({"load_format": "dummy", "random_inputs": (1,)}, {"load_format": "dummy", "random_inputs": (2,)}),
    ],
    ids=["commits", "seeds"],
)
def test_two_commits_or_two_seeds_of_one_model_have_different_names(tmp_path, one, other):
    assert name_of(source(tmp_path, **one)) != name_of(source(tmp_path, **other))


def test_files_newer_than_the_process_are_refused_if_nothing_looked_at_them_before_loading(tmp_path):
    model = folder(tmp_path)

    with pytest.raises(Unsupported, match="changed while the engine started"):
        identify([model], earlier_stamp=naming.stamp([model]), stamped_before_loading=False)


def test_files_that_change_while_the_engine_starts_are_refused(tmp_path):
    before = naming.stamp([folder(tmp_path)])

    with pytest.raises(Unsupported, match="changed while the engine started"):
        identify([folder(tmp_path, b"other weights")], earlier_stamp=before, stamped_before_loading=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "which weights lie at"),
        ({"commit": "abc", "load_format": "tensorizer"}, "load format tensorizer"),
        ({"commit": "abc", "further_weights": "text_model_id"}, "text_model_id loads further weights"),
    ],
)
def test_weights_that_nothing_names_are_refused(tmp_path, changes, cause):
    with pytest.raises(Unsupported, match=cause):
        naming.check_named([source(tmp_path, **changes)])
