"""Two real servers, each with its sidecar and with its engine core in a process of its own, and a metaserver.

The sidecars have their disks on one volume.
"""

import json
import re
import tempfile
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.engine.nursery import CALL_SECONDS, answers, nixl
from harness.engine.volume import disk_flags
from harness.support import eventually
from kvpool.protocol.layout import size_for
from tests.storm import loras


def common_options(model):
    """What all engines of a round have, the judges too."""
    options = {"block_size": model.block, "max_model_len": model.longest_chat + model.block}
    if model.name == "mla":  # with the CPU's own kernels, an MLA answer depends on the other requests in its batch
        native = {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
        options |= {"compilation_config": {"custom_ops": ["none"]}, "ir_op_priority": native}
    return options | (loras.OPTIONS if model.has_loras else {})


class Pod:
    def __init__(self, server, sidecar, volume):
        self.server, self.sidecar, self.volume = server, sidecar, volume
        self.refusing = 0  # odd while a route may abort or refuse requests, and it never falls
        self.loading_adapters = threading.Lock()
        self._disk_hits = Counter()  # by daemon, since each counts from 0

    def post(self, route, body=None):
        data, headers = json.dumps(body).encode() if body else b"", {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(self._url(route), data, headers), timeout=CALL_SECONDS).close()

    def metric(self, name):
        with urllib.request.urlopen(self._url("/metrics"), timeout=CALL_SECONDS) as response:
            return sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)$", response.read().decode(), re.MULTILINE)))

    def count_disk_hits(self):
        """Return the blocks so far. Call this also before anything that may end the daemon."""
        with suppress(OSError, psutil.NoSuchProcess, IndexError):  # it is being replaced
            self._disk_hits |= {self.sidecar.daemon_pid(): self.sidecar.get("/v1/stats")["diskHits"]}
        return self._disk_hits.total()

    def is_alive(self):
        return answers(self.server.port)

    @contextmanager
    def refusing_requests(self):
        self.refusing += 1
        try:
            yield
        finally:
            self.refusing += 1

    def _url(self, route):
        return f"http://127.0.0.1:{self.server.port}{route}"


class Pods:
    def __init__(self, plan, nursery, fleet, without):
        self.plan, self.fleet, self.disks = plan, fleet, Path(tempfile.mkdtemp(dir=nursery.folder))
        self.metaserver = fleet.metaserver("--policy", plan.policy)
        self.all = [self._start(number, nursery, without) for number in range(2)]
        fleet.wait_ready()
        for pod in self.all:
            pod.server.wait_ready()
            for name in loras.NAMES if plan.model.has_loras else ():
                loras.load(pod, name)
        self.wait_attached()
        self._check_block()

    def wait_attached(self):
        self.fleet.wait_ready()
        eventually(lambda: all(pod.sidecar.get("/v1/status")["engines"] for pod in self.all), seconds=120)

    def metric(self, name):
        return round(sum(pod.metric(name) for pod in self.all))

    def stat(self, name):
        return sum(pod.sidecar.get("/v1/stats")[name] for pod in self.all)

    def _check_block(self):
        """The chats and the caches are sized in blocks, and vLLM may choose larger ones than it was asked for."""
        layout, planned = self.all[0].sidecar.get("/v1/status")["fingerprintParts"]["layout"], self.plan.model.block
        assert f"block {planned} " in layout, f"The engine has `{layout}`, not {planned}. Fit the model in plan.py."

    def _start(self, number, nursery, without):
        model = self.plan.model
        disk = disk_flags(self.disks, blocks=model.pool_blocks, block_bytes=model.slot_bytes)
        size = size_for(self.plan.memory_blocks, model.slot_bytes)
        sidecar = self.fleet.sidecar(*disk if self.plan.has_disks else (), size=size)
        options = common_options(model) | {
            "num_gpu_blocks_override": model.device_blocks,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 128,
            "scheduling_policy": ("priority", "fcfs")[number],
            "disable_uvicorn_access_log": True,
        }
        if self.plan.split:
            options["kv_transfer_config"] = nixl(("kv_producer", "kv_consumer")[number])
        if self.plan.split and number == 0:  # it holds each prompt until decode has room, or for 30 s if that aborts
            options["num_gpu_blocks_override"] *= 3
        environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
        if model.recurrent:
            environment["KVPOOL_DECODE_CHECKPOINTS"] = "2"
        if model.has_loras:
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        volume = loras.Volume(self.fleet.folder / f"loras-{number}")

        def prepare(process):
            process.call("os:chdir", volume.folder)
            process.call("tests.storm.inside:prepare", token_by_token=model.token_by_token, without=without)

        return Pod(nursery.server(model.name, sidecar, env=environment, prepare=prepare, **options), sidecar, volume)
