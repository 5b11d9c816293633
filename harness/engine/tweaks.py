"""Runs in an engine's process."""

from unittest import mock

from vllm.v1.kv_offload.base import get_offload_group_idx

from harness.engine import inside
from kvpool.protocol import deadlines


def be_patient():
    """These tests count every block, so a busy machine must not pass for a sick sidecar."""
    deadlines.SCHEDULER_CALL = 60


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
