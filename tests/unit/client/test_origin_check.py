"""A request that pulls from an engine with other weights is set apart by a salt."""

import runpy

import pytest

from kvpool.engine.scheduler import origin as origin_check
from kvpool.engine.scheduler.origin import origin_name, parameters_for_puller, salt_if_foreign
from kvpool.engine.stand_down import logger


def from_prefill(origin):
    return {"do_remote_prefill": True} | parameters_for_puller({"do_remote_decode": True}, origin, bidirectional=False)


@pytest.mark.parametrize("given", [{}, {"do_remote_decode": True}, from_prefill("new")])
def test_a_request_that_pulls_nothing_or_from_the_same_model_is_left_alone(given):
    assert salt_if_foreign(given, "new", None) is None


@pytest.mark.parametrize(
    ("given", "own"),
    [
        (from_prefill("old"), "new"),
        (from_prefill(None), "new"),
        (from_prefill("new"), None),
        (from_prefill(None), None),
        ({"do_remote_prefill": True}, "new"),
        ({"do_remote_decode": True, "remote_block_ids": [1]}, "new"),
        ({"do_remote_prefill": True, "kvpool_origin": ["new"]}, "new"),
    ],
)
def test_a_pull_is_set_apart_unless_both_engines_name_the_same_model(given, own):
    assert salt_if_foreign(given, own, None)


def test_what_is_set_apart_stays_separate_by_origin_and_by_tenant():
    salts = [salt_if_foreign(from_prefill(origin), "new", salt) for origin in "ab" for salt in (None, "x", "y")]

    assert len(set(salts)) == 6


@pytest.mark.parametrize(("source", "foreign"), [("new", False), ("old", True)])
def test_decode_vouches_for_an_answer_only_if_its_prompt_came_from_the_same_model(source, foreign):
    pulled = from_prefill(source) | {"do_remote_prefill": False}

    passed_on = parameters_for_puller(pulled, "new", bidirectional=True)

    assert bool(salt_if_foreign(passed_on, "new", None)) == foreign


@pytest.mark.parametrize(("still_to_pull", "bidirectional"), [(False, False), (True, True)])
def test_decode_names_no_model_where_nixl_gives_no_parameters(still_to_pull, bidirectional):
    assert parameters_for_puller({"do_remote_prefill": still_to_pull}, "new", bidirectional=bidirectional) is None


def test_an_answer_to_a_prompt_from_another_model_is_foreign_to_that_model_too():
    pulled = from_prefill("old") | {"do_remote_prefill": False}

    assert salt_if_foreign(parameters_for_puller(pulled, "new", bidirectional=True), "old", None)


def test_one_warning_is_given_and_only_once_both_engines_have_named_their_weights(monkeypatch):
    warnings = []
    monkeypatch.setattr(logger, "warning", warnings.append)
    check = runpy.run_path(origin_check.__file__)["salt_if_foreign"]  # a copy that has not warned yet

    check(from_prefill(None), "new", None)
    check(from_prefill("old"), None, None)
    assert warnings == []

    check(from_prefill("old"), "new", None)
    check(from_prefill("older"), "new", None)
    assert ["bypass the pool" in message for message in warnings] == [True]


def test_what_is_pulled_from_another_release_of_vllm_is_set_apart_with_no_warning(monkeypatch):
    warnings, notes = [], []
    monkeypatch.setattr(logger, "warning", warnings.append)
    monkeypatch.setattr(logger, "info", lambda text, *values: notes.append(text % values))
    check = runpy.run_path(origin_check.__file__)["salt_if_foreign"]
    own = origin_name("model", "0.36.0")

    assert all(check(from_prefill(origin_name("model", version)), own, None) for version in ("0.31.0", "0.35.0"))
    assert (warnings, ["until the upgrade is done" in note for note in notes]) == ([], [True])

    assert check(from_prefill(origin_name("another model", "0.36.0")), own, None)
    assert len(warnings) == 1
