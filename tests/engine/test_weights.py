"""Weights in a bucket are named by their objects' versions. The loader is vLLM's own, and the server speaks S3."""

import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

from harness.engine.nursery import MODELS, RIG, Engine, engine_options, prompt
from harness.support import eventually
from kvpool.protocol.notices import STOOD_DOWN, read_notices
from kvpool_cli.local.ports import Ports

TEXT = prompt(200, seed=1)
URL = "s3://models/dense"
OPTIONS = engine_options("dense", skip_tokenizer_init=True, enable_prefix_caching=False)
PROBES = "tests.engine.fingerprint_probes"


class Store:
    def __init__(self, port, folder):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "RUNAI_STREAMER_S3_ENDPOINT": self.endpoint,
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "VLLM_ASSETS_CACHE": str(folder),
            "KVPOOL_SALT": "set for another reason",
        }

    def put(self, path, data=b""):
        headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read-write"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{self.endpoint}/{path}", data, headers, method="PUT"), timeout=60
        ):
            return True

    def make_bucket(self):
        with suppress(OSError):
            return self.put("models")
        return False

    def upload(self, *, fine_tuned=False):
        weights = bytearray((MODELS / "dense/model.safetensors").read_bytes())
        weights[len(weights) // 8 * 4] ^= fine_tuned
        self.put("models/dense/model.safetensors", bytes(weights))
        self.put("models/dense/config.json", (MODELS / "dense/config.json").read_bytes())


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    ports = Ports()
    port = ports.take()
    command = [RIG, "exec", "timeout", "900", "moto_server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            store = Store(port, tmp_path_factory.mktemp("assets"))
            eventually(store.make_bucket, seconds=60)
            yield store
        finally:
            server.terminate()
            ports.close()


def test_weights_that_are_overwritten_in_a_bucket_miss_whatever_the_salt(fleet, engines, store):
    sidecar = fleet.sidecar()

    def cached():
        eventually(lambda: sidecar.get("/v1/status")["engines"] == 0)
        with engines.process(sidecar, store.env, Engine) as engine:
            engine.call("start", URL, **OPTIONS)
            engine.wait_attached()
            return engine.generate(TEXT).cached

    store.upload()
    first = cached()
    store.put("models/dense/README.md", b"No part of the model.")
    second = cached()
    store.upload(fine_tuned=True)

    assert (first, second, cached()) == (0, 192, 0)


def test_weights_that_are_overwritten_while_the_engine_starts_have_no_name(engines, store):
    store.upload()
    process = engines.process(env=store.env)
    process.call(f"{PROBES}:configure", URL, **OPTIONS)
    stamp = process.call(f"{PROBES}:snapshot")["files"]
    unchanged = process.call(f"{PROBES}:why_unnamed", stamp)
    store.upload(fine_tuned=True)

    assert unchanged is None
    assert "changed while the engine started" in process.call(f"{PROBES}:why_unnamed", stamp)


def test_a_store_that_never_answers_delays_the_start_by_a_bounded_time(engines, store, tmp_path):
    socket_path = str(tmp_path / "socket")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        process = engines.process(socket_path, store.env | {"AWS_ENDPOINT_URL": endpoint})
        process.call(f"{PROBES}:wait_for_buckets", 1)

        assert process.call("transfer_config", str(MODELS / "dense"), model_weights=URL, **OPTIONS) is None

    assert "could not be listed (TimeoutError)" in read_notices(socket_path)[STOOD_DOWN]


def test_by_hand_files_that_are_newer_than_the_process_have_no_name(engines, tmp_path):
    """Without the plugin, the first look at the files comes after they were loaded."""
    model = shutil.copytree(MODELS / "dense", tmp_path / "model")
    time.sleep(0.05)  # a process's start is known to a tick
    process = engines.process()
    process.call(f"{PROBES}:configure", str(model), **OPTIONS)

    def why_unnamed():
        return process.call(f"{PROBES}:why_unnamed", process.call(f"{PROBES}:snapshot")["files"], before_loading=False)

    unchanged = why_unnamed()
    shutil.copy2(MODELS / "dense/model.safetensors", model)

    assert unchanged is None
    assert "changed while the engine started" in why_unnamed()
