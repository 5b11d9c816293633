"""Each engine that NIXL lets another pull from names its model, so that other weights' blocks reach no pool."""

from types import SimpleNamespace

import pytest
from vllm.v1.request import RequestStatus

from kvpool.vllm.adapter.nixl import parameters_for_puller, set_apart_if_foreign

ON_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
ON_DECODE = {"do_remote_decode": False, "do_remote_prefill": False}  # NIXL has cleared the second as it pulled


def request_with(parameters):
    return SimpleNamespace(
        kv_transfer_params=parameters,
        status=RequestStatus.FINISHED_STOPPED,
        cache_salt=None,
        block_hashes=[],
        update_block_hashes=lambda: None,
    )


def finish(parameters, origin, *, bidirectional=True):
    nixl = SimpleNamespace(connector_scheduler=SimpleNamespace(is_bidirectional_kv_xfer_enabled=bidirectional))
    return parameters_for_puller(request_with(parameters), origin, connectors=SimpleNamespace(_connectors=[nixl]))


@pytest.mark.parametrize(("prefills_origin", "foreign"), [("old", False), ("new", True)])
def test_what_prefill_pulls_back_from_a_decode_engine_with_other_weights_is_set_apart(prefills_origin, foreign):
    handed_back = finish(ON_DECODE | finish(ON_PREFILL, "old"), "old") or {}

    assert set_apart_if_foreign(request_with(ON_PREFILL | handed_back), prefills_origin) == foreign


def test_blocks_from_other_weights_stay_foreign_when_they_are_handed_on():
    handed_back = finish(ON_DECODE | finish(ON_PREFILL, "old"), "new") or {}

    assert set_apart_if_foreign(request_with(ON_PREFILL | handed_back), "new")


def test_an_answer_gains_no_parameters_where_nixl_gives_none():
    assert finish(ON_DECODE, "old", bidirectional=False) is None
    assert finish(None, "old") is None
