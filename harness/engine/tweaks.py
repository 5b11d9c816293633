"""Runs in an engine's process."""

from unittest import mock

from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.request import LoRARequest
from vllm.v1.kv_offload.base import get_offload_group_idx

from harness.engine import inside
from kvpool.engine.scheduler.view import block_key
from kvpool.protocol import deadlines


def be_patient():
    """These tests count every block, so a busy machine must not pass for a sick sidecar."""
    deadlines.SCHEDULER_CALL = 60


def always_fetch():
    """Nor must it pass for a disk or a peer that is slower than computing."""
    be_patient()
    deadlines.QUICK_FETCH = deadlines.STALLED_FETCH = deadlines.WHOLE_FETCH


def mend_loras():
    """Cure two faults that old releases have without kvpool too, as newer ones do. Elsewhere this changes nothing.

    On a CPU they apply an adapter to tokens that have none, for which kvpool stands down. And they end the engine if
    a name is loaded again while its old requests run, since they take the two adapters for one.
    """
    shrink = lora_ops.bgmv_shrink

    def shrink_own_tokens(inputs, weights, output, indices, scaling=1.0):
        shrink(inputs.masked_fill((indices == -1).unsqueeze(-1), 0), weights, output, indices, scaling)

    lora_ops.bgmv_shrink = shrink_own_tokens
    LoRARequest.__hash__ = lambda request: hash((request.lora_name, request.lora_int_id))
    LoRARequest.__eq__ = lambda request, other: isinstance(other, LoRARequest) and hash(request) == hash(other)


def block_size():
    return inside.core().scheduler.block_size


def load_the_previous_state_once():
    manager = inside.connector().scheduler.manager

    def prepare_load(keys, context):
        patch.stop()
        status = inside.connector().scheduler._req_status[context.req_id]
        previous = {}
        for group, state in zip(status.config.kv_group_configs, status.group_states, strict=True):
            if group.requires_cow_source:
                (key,) = (key for key in keys if get_offload_group_idx(key) == group.group_idx)
                previous[key] = state.offload_keys[state.offload_keys.index(key) - 1]
        return manager.prepare_load([previous.get(key, key) for key in keys], context)

    patch = mock.patch.object(manager, "prepare_load", prepare_load)
    patch.start()


def policy():
    """Return the policy as this engine knows it, once it shares. `keeper` also needs the sides' shares."""
    info = inside.connector()._manager.pool.session.pool_info
    return info.policy if info.sharing and (info.policy != "keeper" or info.decode_share) else None


def state_keys(blocks):
    """Return the pool's keys of the only running request's states after so many blocks, one of each recurrent group."""
    (request,) = (tracked.view for tracked in inside.connector()._manager.requests.values())
    recurrent = [group.number for group in request.cache.groups if group.is_recurrent]
    keys = [block_key(request.block_hashes[blocks - 1], number) for number in recurrent]
    return {key.tobytes() for key in inside.connector()._manager.pool.maker.derive_each(keys)}
