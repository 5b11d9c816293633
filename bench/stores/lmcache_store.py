"""LMCache in multi-process mode, through the two adapters that its vLLM connector is made of.

The engine's memory is one layer in which a block is contiguous, as it is for the others, and a chunk is one block.
Copies are driven by the engine, which is LMCache's default on a CPU. Its server-driven path has not been compared.
"""

import http.client
import json
import random
import time
import uuid
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from bench.stores.base import Prefix, Store

_TOKENS = 16  # of a block, and the server's --chunk-size
_HEAD_SIZE = 128
_POLL_SECONDS = 0.00005
_DISK_POLL_SECONDS = 0.002


@dataclass
class LMCacheCall:
    request: str
    length: int
    operation: adapters.LoadStoreOp
    holds_locks: bool = False


class LMCache(Store):
    def __init__(self, blocks: int, block_bytes: int, *, server: str, mode: str, admin: str | None) -> None:
        """`admin` is the HTTP address of a server that has a disk."""
        super().__init__(blocks, block_bytes)
        self._admin = admin
        alone = adapters.ParallelStrategy(False, vllm_world_size=1, vllm_worker_id=0, tp_size=1, pp_size=1, n_servers=1)
        common: tuple[Any, ...] = zmq.Context.instance(), "bench", _TOKENS, alone
        options = {"lmcache.mp.mp_transfer_mode": mode, "lmcache.mp.nonblocking_lookup_status": False}
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([server], *common, extra_config=options)
        self._worker = adapters.LMCacheMPWorkerAdapter(server, *common, extra_config=options)
        layer = torch.ones(blocks, 2, _TOKENS, block_bytes // (4 * _TOKENS * _HEAD_SIZE), _HEAD_SIZE, dtype=torch.half)
        self._worker.register_kv_caches({"layer": layer}, layout_hints={"kv_layout": "NHD"})
        self.memory = layer.view(torch.uint8).view(blocks, -1).numpy()  # registering may move it to shared memory

    def prepare(self, prefix: Prefix) -> LMCacheCall:
        tokens = pack_token_ids(random.Random(prefix.prompt).choices(range(100_000), k=prefix.length * _TOKENS))
        places = list(range(prefix.at, prefix.at + prefix.length))
        return LMCacheCall(
            uuid.uuid4().hex, prefix.length, adapters.LoadStoreOp(tokens, [places], 0, prefix.length * _TOKENS)
        )

    def save(self, call: LMCacheCall) -> int:
        self._worker.submit_store_request(call.request, call.operation, self._worker.create_recorded_event())
        return call.length if self._worker.store_futures.pop(call.request).result() else 0

    def load(self, call: LMCacheCall) -> int:
        if self.lookup(call) < call.length:  # the lookup takes the locks that a retrieve needs
            return 0
        call.holds_locks = False
        self._worker.submit_retrieve_request(call.request, call.operation, self._worker.create_recorded_event())
        return call.length if self._worker.retrieve_futures.pop(call.request)[0].result() else 0

    def lookup(self, call: LMCacheCall) -> int:
        self._scheduler.maybe_submit_lookup_request(call.request, call.operation.token_bytes)
        while (tokens := self._scheduler.check_lookup_result(call.request)) is None:
            time.sleep(_POLL_SECONDS)
        call.holds_locks = tokens > 0
        return int(tokens) // _TOKENS

    def finish(self, call: LMCacheCall) -> None:
        if call.holds_locks:
            found = self._scheduler.check_lookup_result(call.request)
            self._scheduler.free_lookup_locks(call.operation.token_bytes, 0, found, call.request)
        self._scheduler.cleanup_lookup_result(call.request)
        self._scheduler.end_session(call.request)

    def settle(self) -> None:
        while self._admin and _is_writing(self._admin):
            time.sleep(_DISK_POLL_SECONDS)


def _is_writing(admin: str) -> bool:
    with closing(http.client.HTTPConnection(admin)) as connection:
        connection.request("GET", "/status")
        stores = json.load(connection.getresponse())["storage_manager"]["store_controller"]
    return bool(stores["pending_keys_count"] or stores["in_flight_task_count"])
