"""Runs under the rig: vLLM's real scheduler and the real connector, at block size 4, with a stand-in for the model.

The CPU runner has neither overlapped steps nor drafts, and production has both. Here a device block holds a digest of
the tokens that went into it, by the rules of vLLM's GPU runner. Those bytes go through the real pool. Each copy is
checked against what its key promises, and so is each block that a request starts from.
"""

import collections
import functools
import hashlib
import itertools
import uuid
from unittest import mock

import numpy as np
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    LoadConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from harness.engine.tweaks import be_patient
from harness.support import eventually
from kvpool.engine.copies.slot_layout import SlotPart
from kvpool.engine.rank_news import RankNews
from kvpool.protocol.layout import Header
from kvpool.session.session import attach_rank
from kvpool.vllm.adapter.pages import RankReport
from kvpool.vllm.adapter.rank_metadata import RankMetadata
from tests.engine.hybrid import by_release
from tests.engine.hybrid.crowd import crowd

BLOCK = 4
SLOT_BYTES = 64
MAX_TOKENS = 512
WRONG_DRAFT = 1
JUNK = bytes(SLOT_BYTES)

_engines = {}


def prepare():
    init_none_hash(sha256)
    be_patient()
    by_release.schedule_as_for_a_gpu()


def start(model, connector, **options):
    engine = ModellessEngine(model, connector, **options)
    _engines[id(engine)] = engine
    return id(engine)


def invoke(engine, method, *args, **named):
    if method == "crowd":
        return crowd(_engines[engine], *args, **named)
    return getattr(_engines[engine], method)(*args, **named)


def stop_all():
    while _engines:
        _engines.popitem()[1].close()


def content(group, tokens):
    return hashlib.shake_128(repr((group, tokens)).encode()).digest(SLOT_BYTES)


class ModellessEngine:
    """`groups` maps "attention", "window" or any other name, which is a recurrent group, to its block size."""

    def __init__(self, model, connector, *, groups, retention=0, overlap=False, drafts=0, device_blocks=400, **limits):
        self.kernel_checkpoints = limits.pop("kernel_checkpoints", False)
        config = _config(model, connector, retention, overlap, drafts, limits)
        cache = by_release.cache_config(
            groups, blocks=device_blocks, drafts=drafts, retention=retention, kernel_checkpoints=self.kernel_checkpoints
        )
        config.cache_config.num_gpu_blocks = device_blocks
        scheduler_class = AsyncScheduler if overlap else Scheduler
        self.scheduler = scheduler_class(config, cache, StructuredOutputManager(config), max(groups.values()), BLOCK)
        self.groups, self.overlap, self.drafts = list(groups.items()), overlap, drafts

        name, part = uuid.uuid4().hex, SlotPart([], False, SLOT_BYTES, True, "")
        self.connector = self.scheduler.connector
        self.connector._attach([RankReport(name, 0, [part] * len(groups))])
        self.session, self.maker, _ = self.connector._manager.pool
        self.rank = attach_rank(connector["kv_connector_extra_config"]["socket"], engine=name, on_mapping=None)

        self.device, self.requests, self.texts, self.positions, self.hits = {}, {}, {}, {}, {}
        self.in_flight, self.stores, self.loads = collections.deque(), {}, {}
        self.stored_states, self.loads_held, self.stores_held = [], False, False
        self.loads_fail, self.failed_loads = False, 0
        self.load_keys = {}  # by the id of a load's slots. Up to 0.33, vLLM keeps a job's keys in no order
        manager = self.connector.scheduler.manager
        manager.prepare_load = functools.partial(self._noting_keys, manager.prepare_load)
        self.promised = {}  # by vLLM's key: the group, the block's end, and its right bytes

    def close(self):
        self.session.close()
        self.rank.close()

    def ready(self):
        return bool(self.rank.mapping and self.session.pool_info.sharing)

    def submit(self, text, prompt_tokens, answer_tokens=1, stop=None, *, name=None, priority=0):
        """The model goes on with `text`, or with zeros past its end."""
        name, text = name or uuid.uuid4().hex, text + [0] * MAX_TOKENS
        self.requests[name] = _request(name, text[:prompt_tokens], answer_tokens, stop, priority)
        self.texts[name] = text
        self.positions.pop(name, None)
        self.hits.pop(name, None)
        self._promise(text[: prompt_tokens + answer_tokens])
        self.scheduler.add_request(self.requests[name])
        return name

    def stream(self, text, first_piece):
        """Send a prompt in two pieces. The second takes the place of the token that was sampled after the first."""
        self.texts["streamed"] = guessed = [*text[:first_piece], WRONG_DRAFT]
        self._promise(guessed)
        self._promise(text)
        for piece in (text[:first_piece], text[first_piece:]):
            self.scheduler.add_request(_request("streamed", piece, 1, None, resumable=True))
            self.requests["streamed"] = self.scheduler.requests["streamed"]
            while self.requests["streamed"].status != RequestStatus.WAITING_FOR_STREAMING_REQ:
                self.step()
            self.texts["streamed"] = [*text, 0]
        self.abort("streamed")

    def _promise(self, text):
        hashes = _request("", text, 1, None).block_hashes
        for (number, each), group in itertools.product(enumerate(hashes, 1), range(len(self.groups))):
            self.promised[make_offload_key(each, group)] = group, number * BLOCK, content(group, text[: number * BLOCK])

    def run(self, name=None, until_tokens=None):
        """Step until request `name` has that many tokens, or else until nothing is left to do."""
        while self.scheduler.has_requests() or self.in_flight:
            if name and self.requests[name].num_tokens >= until_tokens:
                break
            self.step()
        eventually(self.session.sync_directory, seconds=60)

    def hit(self, text):
        """Run a prompt, and return how many of its tokens were not computed."""
        name = self.submit(text, len(text))
        self.run()
        return self.hit_of(name)

    def hit_of(self, name):
        return self.hits[name]

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def start_with(self, tokens):
        """Step until a request has computed a first chunk of that many tokens."""
        with mock.patch.object(self.scheduler, "max_num_scheduled_tokens", tokens):
            while not self.hits:
                self.step()

    def fail(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ERROR)

    def preemptions(self):
        return sum(request.num_preemptions for request in self.requests.values())

    def forget_device_cache(self):
        assert self.scheduler.reset_prefix_cache()

    def preempt_all(self, *, reset_pool=False):
        return self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=reset_pool)

    def loads_under_way(self):
        return len(self.loads)

    def fail_first_load(self):
        transfer, _ = self.loads[min(self.loads)]
        transfer.src_spec.grant = None

    def unfinished_after(self, steps):
        for _ in range(steps):
            if self.scheduler.has_requests() or self.in_flight:
                self.step()
        return self.scheduler.get_num_unfinished_requests()

    def lookups_in_a_step(self):
        with mock.patch.object(self.connector, "get_num_new_matched_tokens", return_value=(None, False)) as lookup:
            self.step()
        return lookup.call_count

    def loads_failed(self):
        return self.failed_loads

    def start_order(self):
        return list(self.hits)

    def hold_next_load(self, count=1):
        """Step until that many loads have their leases, and copy nothing until `release_loads`."""
        self.loads_held = True
        while len(self.loads) < count:
            self.step()

    def release_loads(self):
        self.loads_held = False

    def ever_stored(self):
        return self.stored_states

    def leaked(self):
        blocks = self.scheduler.kv_cache_manager.block_pool
        return blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks() + len(self.connector._manager.requests)

    def states(self, text, *, anywhere=False, group="state"):
        """Return where the states of `text` end that this pool holds or, with `anywhere`, the directory lists too."""
        ends = range(BLOCK, len(text) + 1, BLOCK)
        keys = self.keys(text, [(group, end) for end in ends])
        self.session.barrier()
        found = self.session.locate(keys).result().found if anywhere else self.session.lookup(keys)
        return [end for end, present in zip(ends, found, strict=True) if present]

    def keys(self, text, blocks):
        hashes, numbers = _request("", text, 1, None).block_hashes, self._group_numbers()
        return self.maker.derive_each([make_offload_key(hashes[end // BLOCK - 1], numbers[g]) for g, end in blocks])

    def hold_only(self, text, blocks):
        """Leave the pool as evictions would have: with these (group, end) blocks of `text`."""
        self.session.reset()
        if blocks:
            grant, numbers = self.session.reserve(self.keys(text, blocks)), self._group_numbers()
            for slot, (group, end) in zip(grant.slots, blocks, strict=True):
                self._pool(grant)[slot] = np.frombuffer(content(numbers[group], text[:end]), np.uint8)
            self.session.commit(grant)
        eventually(self.session.sync_directory, seconds=60)

    def slot_holds(self, slot, group, text):
        memory = self.rank.mapping.memory
        return Header.read(memory).blocks(memory)[slot].tobytes() == content(self._group_numbers()[group], text)

    def step(self):
        if self.scheduler.has_requests():
            step = self.scheduler.schedule()
            self.in_flight.append((step, self._execute(step)))
            if self.overlap and len(self.in_flight) < 2:
                return
        step, output = self.in_flight.popleft()
        self.scheduler.update_from_output(step, output)
        if self.drafts and not self.overlap:  # under overlap, drafts stay in the runner
            running = [request for request in self.scheduler.running if request.num_output_tokens]
            drafts = [self._draft(request) for request in running]
            self.scheduler.update_draft_token_ids(DraftTokenIds([request.request_id for request in running], drafts))

    def _draft(self, request):
        return [*self.texts[request.request_id][request.num_tokens :][: self.drafts - 1], WRONG_DRAFT]

    def _execute(self, step):
        """A copy runs as late as vLLM allows: after the next forward pass, or later if held, unless it is flushed."""
        meta, done = step.kv_connector_metadata, by_release.job_reports()
        due, self.stores = self.stores, {job: self._keyed(job, each) for job, each in meta.store_jobs.items()}
        for job in (due.keys() | self.stores.keys()) & meta.jobs_to_flush:
            self._store(job, *due.pop(job, None) or self.stores.pop(job), done)
        loaded = {self._load(job, *self.loads.pop(job), done) for job in self.loads.keys() & meta.jobs_to_flush}
        self.device |= dict.fromkeys(step.new_block_ids_to_zero or (), JUNK)
        self.loads |= {job: self._keyed(job, each) for job, each in meta.load_jobs.items()}
        for request in step.scheduled_new_reqs:
            self.hits.setdefault(request.req_id, request.num_computed_tokens)
        for name in step.preempted_req_ids or ():
            self.positions.pop(name, None)
        names = list(step.num_scheduled_tokens)
        sampled = [self._forward(name, step) for name in names]
        if self.stores_held:
            self.stores |= due
        else:
            for job, store in due.items():
                self._store(job, *store, done)
        loaded |= {self._load(job, *self.loads.pop(job), done) for job in list(self.loads) if not self.loads_held}
        transfers = KVConnectorOutput(
            finished_recving={name for name, _ in loaded},
            failed_recving={name for name, failed in loaded if failed},
            kv_connector_worker_meta=RankMetadata(done, RankNews()),
        )
        return by_release.step_output(names, sampled_token_ids=sampled, kv_connector_output=transfers)

    def _forward(self, name, step):
        """Of each step's drafts, the last is rejected."""
        request, text, scheduled = self.requests[name], self.texts[name], step.num_scheduled_tokens[name]
        start = self.positions.get(name, request.num_computed_tokens - scheduled)
        if name not in self.positions:
            self._check_start(name, start)
        drafted = len(step.scheduled_spec_decode_tokens.get(name, ()))
        end = self.positions[name] = start + scheduled - bool(drafted)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, ((kind, size), table) in enumerate(zip(self.groups, tables, strict=True)):
            running = (start + scheduled - 1) // size
            self.device |= dict.fromkeys(table[start // size :], JUNK)
            if kind in ("attention", "window"):
                written = range(start // size, end // size)
            else:
                self.device[table[running]] = content(group, text[:end])
                written = [end // size - 1] if drafted and end // size > start // size else []
                if self.kernel_checkpoints and not drafted and start < (end - 1) // size * size:
                    written = [(end - 1) // size - 1]
            self.device |= {table[column]: content(group, text[: (column + 1) * size]) for column in written}
        return text[end + 1 - max(1, drafted) : end + 1] if end >= request.num_tokens else []

    def _check_start(self, name, start):
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, ((kind, size), table) in enumerate(zip(self.groups, tables, strict=True)):
            reach = {"attention": start, "window": 2 * size - 1}.get(kind, 1)
            for column in range(max(0, start - reach) // size, start // size):
                right = content(group, self.texts[name][: (column + 1) * size])
                assert self.device.get(table[column]) == right, f"a request starts from wrong bytes at {start}"

    def _noting_keys(self, prepare_load, keys, context):
        slots = prepare_load(keys, context)
        self.load_keys[id(slots)] = list(keys)
        return slots

    def _keyed(self, job, transfer):
        """Return the job, and the key of each of its blocks."""
        if attempt := self.connector._saves._copying.get(job):
            key_of = dict(zip(attempt.grant.slots, attempt.copy.keys, strict=True))
            return transfer, [key_of[slot] for slot in transfer.dst_spec.slots]
        return transfer, self.load_keys.pop(id(transfer.src_spec))

    def _store(self, job, transfer, keys, done):
        spec = transfer.dst_spec
        for key, block, slot in zip(keys, transfer.src_spec.block_ids, spec.slots, strict=True):
            group, end, right = self.promised[key]
            assert self.device[block] == right, f"wrong bytes for {end}"
            self._pool(spec.grant)[slot] = np.frombuffer(right, np.uint8)
            if self.groups[group][0] == "state":
                self.stored_states.append(end)
        done.mark_completed(job)

    def _load(self, job, transfer, keys, done):
        """Return the request, and whether its load failed. A reset ends a read lease, and a lookup is only a hint."""
        spec = transfer.src_spec
        failed = self.loads_fail or spec.grant is None or self.rank.mapping.blocks(spec.grant) is None
        for key, block, slot in zip(keys, transfer.dst_spec.block_ids, spec.slots, strict=True):
            self.device[block] = JUNK if failed else self._pool(spec.grant)[slot].tobytes()
            assert failed or self.device[block] == self.promised[key][2], f"wrong bytes for {self.promised[key][1]}"
        done.mark_completed(job)
        if failed:
            done.failed_jobs.add(job)
        self.failed_loads += failed
        return transfer.req_id, failed

    def _pool(self, grant):
        blocks = self.rank.mapping.blocks(grant)
        assert blocks is not None, "a leased slot was given away"
        return blocks

    def _group_numbers(self):
        return {name: number for number, (name, _) in enumerate(self.groups)}


def _request(name, prompt, answer_tokens, stop, priority=0, **more):
    sampling = SamplingParams(max_tokens=answer_tokens, stop_token_ids=stop and [stop])
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request(name, prompt, sampling, None, priority=priority, block_hasher=hasher, **more)


@functools.cache
def _model(folder):
    return ModelConfig(model=folder, skip_tokenizer_init=True, max_model_len=MAX_TOKENS, enforce_eager=True)


def _config(model, connector, retention, overlap, drafts, limits):
    config = VllmConfig(
        model_config=_model(model),
        load_config=LoadConfig(load_format="dummy"),
        scheduler_config=SchedulerConfig(
            max_model_len=MAX_TOKENS, is_encoder_decoder=False, async_scheduling=False, **limits
        ),
        cache_config=CacheConfig(
            block_size=BLOCK, enable_prefix_caching=True, prefix_cache_retention_interval=retention
        ),
        kv_transfer_config=KVTransferConfig(**connector),
        speculative_config=SpeculativeConfig(method="ngram", num_speculative_tokens=drafts) if drafts else None,
    )
    config.scheduler_config.async_scheduling = overlap  # afterwards: vLLM allows it only with drafts made on a GPU
    by_release.allow_states(config)
    return config
