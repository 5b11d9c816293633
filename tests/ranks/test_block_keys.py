"""The adapter passes keys between vLLM and kvpool's own logic as they are."""

import pytest
from vllm.v1.kv_offload.base import make_offload_key

from kvpool.engine.scheduler.view import block_key, group_of


@pytest.mark.parametrize("group", [0, 1, 300])
def test_a_block_key_is_vllms_offload_key(group):
    theirs = make_offload_key(bytes(range(32)), group)

    assert block_key(bytes(range(32)), group) == theirs
    assert group_of(theirs) == group
