"""Runs in an engine's process, before it starts: takes one of kvpool's guards out, to show that a test tells."""

from vllm.v1.kv_offload.base import get_offload_group_idx

from kvpool.vllm.adapter import early_flush
from kvpool.vllm.adapter.save_collector import SaveCollector


def _flush_late():
    early_flush.install = lambda connector_class: None


def _trust_stale_blocks():
    """Take the block numbers that vLLM's offloading scheduler has kept."""

    def kept_blocks(offers, keys, context):
        groups, blocks = offers._scheduler._req_status[context.req_id].group_states, []
        for key in keys:
            group = get_offload_group_idx(key)
            column = (context.get_offload_key_position(key) - 1) // offers._block_tokens[group]
            blocks.append(groups[group].block_ids[column])
        return blocks

    SaveCollector._blocks_in_table = kept_blocks


def take_out(guard):
    {"early-flush": _flush_late, "live-table": _trust_stale_blocks}[guard]()
