"""Real vLLM engines for tests and benchmarks, on the CPU rig.

    with Nursery() as nursery:                          # imports vLLM once, which takes longer than all the rest
        engine = nursery.engine("dense", sidecar, enable_prefix_caching=False)
        answer = engine.generate(prompt(200, seed=1))
        engine.call("harness.engine.inside:step")         # any function, in the engine's process

kvpool gets into an engine as it does in a pod: by a folder on PYTHONPATH, and KVPOOL_SOCKET.
"""

import json
import os
import random
import subprocess
import tempfile
import time
import tomllib
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path

from harness.engine.process_groups import end_group
from harness.support import eventually
from kvpool_cli.local.ports import Ports

REPOSITORY = Path(__file__).parents[2]
RIG = REPOSITORY / "tests/rigs/engine/engine"
MODELS = Path(subprocess.check_output([RIG, "exec", "printenv", "KVPOOL_ENGINE_MODELS"], text=True).strip())
BLOCK = 32
CALL_SECONDS = 300

_BFLOAT16_ONLY = ("gdn", "mla")


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int
    reason: str
    transfer: dict | None = None

    def matches(self, other, tolerance=1e-4):
        gaps = [abs(ours - theirs) for ours, theirs in zip(self.logprobs, other.logprobs, strict=False)]
        return (self.tokens, self.reason) == (other.tokens, other.reason) and all(gap <= tolerance for gap in gaps)


class EngineError(Exception):
    pass


def prompt(length, seed):
    return random.Random(seed).choices(range(100, 20000), k=length)


def nixl(role, **more):
    """What a user writes for prefill (`kv_producer`) or decode (`kv_consumer`)."""
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu", **more}


def engine_options(model, **options):
    return {
        "dtype": "bfloat16" if model in _BFLOAT16_ONLY else "float32",
        "enforce_eager": True,
        "max_model_len": 1024,
        "max_num_seqs": 4,
        "block_size": BLOCK,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.01,  # of all memory, which must be free at the start
    } | options


def post_route(port, route, **body):
    url, headers = f"http://127.0.0.1:{port}{route}", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=CALL_SECONDS) as response:
        return json.loads(response.read() or "{}")


def post_completion(port, tokens, count, *, rank=None, **more):
    """Ask a server or a proxy for a greedy completion of token ids. `rank` picks a data parallel rank."""
    body = {"model": "m", "prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    data = json.dumps(body | {"return_token_ids": True} | more).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    if rank is not None:
        headers["X-data-parallel-rank"] = str(rank)
    return urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=CALL_SECONDS)


def complete(port, tokens, count=16, **more):
    with post_completion(port, tokens, count, logprobs=0, **more) as response:
        reply = json.load(response)
    (choice,), details = reply["choices"], reply["usage"].get("prompt_tokens_details") or {}
    return Answer(
        choice["token_ids"],
        choice["logprobs"]["token_logprobs"],
        details.get("cached_tokens", 0),
        choice["finish_reason"],
    )


def answers(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


class Process:
    """A fork of the nursery, in a process group of its own."""

    def __init__(self, address, environment, log):
        self._connection, self._log = Client(address), log
        self._connection.send((environment, str(log)))
        self.pid = self._connection.recv()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def call(self, function, *args, **named):
        """`function` is `module:name`, or a name in `inside`."""
        self.begin(function, *args, **named)
        return self.end()

    def begin(self, function, *args, **named):
        module, _, name = function.rpartition(":")
        self._connection.send((module or "harness.engine.inside", name, args, named))

    def end(self):
        try:
            result, error = self._connection.recv() if self._connection.poll(CALL_SECONDS) else (None, "It hangs.")
        except EOFError:
            result, error = None, "It died."
        if error:
            warnings = "".join(line for line in self.log().splitlines(keepends=True) if "kvpool is off" in line)
            raise EngineError(f"{self.log()[-3000:]}\n{warnings}{error}")
        return result

    def log(self):
        return self._log.read_text(errors="replace")

    def kill(self):
        if not self._connection.closed:
            end_group(self.pid)
            self._connection.close()


class Engine(Process):
    """An offline engine, with its scheduler in the same process."""

    def generate(self, tokens, count=16, **options):
        """Returns once the request's blocks are saved, and listed in the directory."""
        return self.collect(self.submit(tokens, count, **options))

    def submit(self, tokens, count=16, **options):
        return self.call("submit", tokens, count, **options)

    def collect(self, name):
        answer = Answer(**self.call("collect", name))
        self.call("settle")
        return answer

    def wait_attached(self, *, sharing=False):
        eventually(lambda: self.call("sharing" if sharing else "attached"), seconds=60)


class Server(Process):
    """`vllm serve`, with its engine core in a process of its own."""

    port = 0

    def wait_ready(self):
        deadline = time.monotonic() + CALL_SECONDS
        while not answers(self.port):
            if self._connection.poll(0.2) or time.monotonic() > deadline:
                raise EngineError(f"{self.log()[-5000:]}\nThe server did not start.")


class Nursery:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kvpool-engines-")
        self.folder, self._processes = Path(self._folder.name), []
        self._ports = Ports()
        self._address = str(self.folder / "nursery")
        self.python_path = f"{_install_plugin(self.folder / 'plugin')}:{REPOSITORY}"
        environment = {name: value for name, value in os.environ.items() if name != "KVPOOL_SOCKET"}
        environment |= {"PYTHONPATH": self.python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        program = "import sys; from harness.engine.inside import main; main(sys.argv[1])"
        command = [RIG, "exec", "python", "-c", program, self._address]
        log = self.folder / "nursery.log"
        with log.open("w") as output:
            self._nursery = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        eventually(lambda: os.path.exists(self._address) or self._nursery.poll() is not None, seconds=CALL_SECONDS)
        if self._nursery.poll() is not None:
            raise EngineError(log.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill_since(0)
        self._nursery.stdin.close()
        self._nursery.wait()
        self._ports.close()
        self._folder.cleanup()

    def process(self, sidecar=None, env=None, kind=Process):
        """Return a process that has imported vLLM and started nothing. `sidecar` may also be a socket's path."""
        environment = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(self._ports.take())}
        if sidecar:
            environment["KVPOOL_SOCKET"] = str(getattr(sidecar, "socket", sidecar))
        log = self.folder / f"{len(self._processes)}.log"
        self._processes.append(kind(self._address, environment | (env or {}), log))
        return self._processes[-1]

    def engine(self, model, sidecar=None, *, env=None, wait=True, prepare=None, **options):
        """`model` is a tiny model's name or a folder, and `options` are those of `vllm.LLM`.

        With `wait=False`, start several at once, and call `end()` on each. `prepare` gets the process first.
        """
        engine = self.process(sidecar, env, Engine)
        if prepare:
            prepare(engine)
        engine.begin("start", str(MODELS / model), **engine_options(model, **{"skip_tokenizer_init": True} | options))
        if wait:
            engine.end()
        return engine

    def server(self, model, sidecar=None, *, env=None, prepare=None, **options):
        """Returns at once: call `wait_ready()`. `options` become flags. The model is served as "m"."""
        server = self.process(sidecar, env, Server)
        if prepare:
            prepare(server)
        server.port = self._ports.take()
        fixed = {"host": "127.0.0.1", "port": server.port, "served_model_name": "m"}
        flags = [_flag(name, value) for name, value in engine_options(model, **fixed | options).items()]
        server.begin("serve", str(MODELS / model), "--enable-prompt-tokens-details", *flags)
        return server

    def started(self):
        return len(self._processes)

    def kill_since(self, started):
        for process in self._processes[started:]:
            process.kill()


def _flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def _install_plugin(folder):
    """Lay out the client alone, with the entry points that the project declares."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    info = folder / f"kvpool-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (folder / "kvpool").symlink_to(REPOSITORY / "client/kvpool")
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvpool\nVersion: {project['version']}\n")
    plugins = project["entry-points"]["vllm.general_plugins"]
    lines = ["[vllm.general_plugins]", *(f"{name} = {target}" for name, target in plugins.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")
    return folder
