"""Runs in an engine's process, before it starts: takes one of kvpool's guards out, to show that a test tells."""

from unittest import mock

from kvpool.engine.scheduler.loras import Loras
from kvpool.engine.scheduler.view import group_of
from kvpool.vllm.adapter import early_flush
from kvpool.vllm.adapter.save_collector import SaveCollector


def _flush_late():
    mock.patch.object(early_flush, "install").start()


def _trust_stale_blocks():
    """Take the block numbers that vLLM's offloading scheduler has kept."""

    def kept_blocks(collector, keys, request):
        groups, blocks = collector._scheduler._req_status[request.request_id].group_states, []
        for key in keys:
            group = group_of(key)
            column = (request.position(key) - 1) // collector._block_tokens[group]
            blocks.append(groups[group].block_ids[column])
        return blocks

    mock.patch.object(SaveCollector, "_blocks_in_table", kept_blocks).start()


def _ignore_lora_changes():
    """File an adapter's blocks under its latest content, whatever computed them."""

    def note_content(loras, blocks, content):
        if isinstance(content, str):
            blocks.content = content

    mock.patch.object(Loras, "_note_content", note_content).start()


def take_out(guard):
    {"early-flush": _flush_late, "live-table": _trust_stale_blocks, "lora-change": _ignore_lora_changes}[guard]()
