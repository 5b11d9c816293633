"""Runs under the rig: imports vLLM once, and forks a process for each connection. See `harness`.

Each process calls the functions that its connection names, and steps its engine in between, as a server would.
"""

import dataclasses
import gc
import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
import uuid
from multiprocessing.connection import Listener

import vllm
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

from harness.engine.process_groups import end_group

llm = None
stepping = True
_answers = {}
_SLOW_IMPORTS = (
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
)


def start(model, **options):
    global llm
    llm = LLM(model, **options)


def serve(*arguments):
    """Never returns."""
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", *arguments]
    main()


def core():
    return llm.llm_engine.engine_core.engine_core


def submit(tokens, count=16, *, transfer=None, salt=None, lora=None, image=None, **sampling):
    name = uuid.uuid4().hex
    extra = {"kv_transfer_params": transfer} if transfer else None
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    params = SamplingParams(max_tokens=count, extra_args=extra, **greedy | sampling)
    prompt = {"prompt_token_ids": list(tokens)} | ({"cache_salt": salt} if salt else {})
    if image is not None:
        prompt["multi_modal_data"] = {"image": image}
    llm.llm_engine.add_request(name, prompt, params, lora_request=lora and LoRARequest(**lora))
    return name


def add_lora(lora):
    return llm.llm_engine.add_lora(LoRARequest(**lora))


def step():
    if llm.llm_engine.has_unfinished_requests():
        _answers.update((output.request_id, output) for output in llm.llm_engine.step() if output.finished)
    else:
        llm.llm_engine.engine_core.get_output()


def step_until(condition):
    while not condition():
        step()
        if not core().scheduler.running:
            time.sleep(0.001)


def collect(name, *, saved=True):
    """Wait for the answer, and for the saves that follow it."""
    step_until(lambda: name in _answers)
    step_until(lambda: not saved or llm.llm_engine.has_unfinished_requests() or not any(saving()))
    output = _answers.pop(name)
    (completion,) = output.outputs
    return {
        "tokens": list(completion.token_ids),
        "logprobs": [
            each[token].logprob for each, token in zip(completion.logprobs, completion.token_ids, strict=True)
        ],
        "cached": output.num_cached_tokens,
        "reason": completion.finish_reason,
        "transfer": output.kv_transfer_params,
    }


def connector():
    """Return kvpool's connector in the scheduler, or None."""
    outer = core().scheduler.connector
    return next((c for c in getattr(outer, "sub_connectors", [outer]) if type(c).__name__ == "KVPoolConnector"), None)


def saving():
    if pool := connector():
        yield core().scheduler.finished_req_ids
        yield pool.has_pending_push_work()


def attached():
    if connector() is None or connector()._manager.retired:
        raise RuntimeError("kvpool is off.")
    pool = connector()._manager.pool
    return bool(pool and pool.session.attachment.connection)


def sharing():
    return attached() and connector()._manager.pool.session.pool_info.sharing


def peers_are_slow():
    return connector()._manager.pool.session.peers_are_slow


def settle():
    """Wait until the sidecar has handled this engine's calls, and its disk and the directory its changes."""
    if (pool := connector()) and pool._manager.pool:
        pool._manager.pool.session.barrier()
        if not pool._manager.retired and attached() and pool._manager.pool.session.pool_info.can_fetch:
            pool._manager.pool.session.sync_directory()


def set_stepping(on):
    global stepping
    stepping = on


def reset_prefix_cache(**options):
    return llm.reset_prefix_cache(**options)


def reload_weights(name):
    """Load the weights again, as a trainer would, with one of them changed."""
    weights = load_file(f"{llm.llm_engine.model_config.model}/model.safetensors")
    weights[name] = weights[name].flip(0)
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": list(weights.items())})


def recomputes_failed_loads():
    return core().scheduler.recompute_kv_load_failures


def write_config(folder, model_type, architecture):
    AutoConfig.for_model(model_type, architectures=[architecture]).save_pretrained(folder)


def accepts_raw_embeddings(model, **options):
    config = EngineArgs(model=model, **options).create_engine_config()
    return config.kv_transfer_config.kv_connector, config.model_config.multimodal_config.enable_mm_embeds


def transfer_config(model, kv_transfer_config=None, **options):
    """Build the configuration only."""
    theirs = kv_transfer_config and KVTransferConfig(**kv_transfer_config)
    built = EngineArgs(model=model, kv_transfer_config=theirs, **options).create_engine_config().kv_transfer_config
    return built and dataclasses.asdict(built)


def pretend_version(version):
    vllm.__version__ = version


def remove_name(owner, name):
    delattr(pkgutil.resolve_name(owner), name)


def _obey(connection):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    environment, log = connection.recv()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    connection.send(os.getpid())
    while True:
        while stepping and llm and core().scheduler.has_requests() and not connection.poll(0.001):
            step()
        module, function, args, named = connection.recv()
        try:
            connection.send((getattr(importlib.import_module(module), function)(*args, **named), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


def _end_with_the_tests(children):
    sys.stdin.read()
    for child in children:
        if os.path.exists(f"/proc/{child}") and os.getpgid(child) == child:
            end_group(child)
    os._exit(0)


def _give_pipeline_stages_their_input():
    """Up to 0.33, a CPU's runner makes this buffer only as it warms up, which an eager engine never does."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    receive = CPUModelRunner.sync_and_gather_intermediate_tensors

    def make_and_receive(runner, *args, **named):
        if runner.intermediate_tensors is None:
            shape = runner.max_num_tokens, runner.model_config.dtype, runner.device
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(*shape)
        return receive(runner, *args, **named)

    CPUModelRunner.sync_and_gather_intermediate_tensors = make_and_receive


def main(address):
    for module in _SLOW_IMPORTS:
        importlib.import_module(module)
    if vllm.__version_tuple__ < (0, 34):
        _give_pipeline_stages_their_input()
    # Each of these saves a cold start of Python: per architecture, and per rank.
    registry._run_in_subprocess = lambda function: function()
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: fork
    get_checkpoint_conversion_mapping("llama")  # builds a table, once
    gc.freeze()  # vLLM collects garbage several times as it starts
    children = []  # never reaped, so that their ids stay theirs
    with Listener(address) as listener:
        print("ready", flush=True)
        threading.Thread(target=_end_with_the_tests, args=(children,), daemon=True).start()
        while True:
            connection = listener.accept()
            if child := os.fork():
                children.append(child)
                connection.close()
                continue
            try:
                sys.stdin = open(os.devnull)  # noqa: SIM115 (the thread above held the old one's lock)
                _obey(connection)
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os.killpg(0, signal.SIGKILL)
