"""Dynamo's indexer and vllm-router, from the environment that `make test-routers` installs."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from harness.support import eventually

ROUTERS = Path(__file__).parents[2] / ".venv-routers"


@contextmanager
def running(port, module, *flags):
    command = [ROUTERS / "bin/python", "-m", module, "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close() is None, 60)
            yield
        finally:
            process.kill()


class Indexer:
    def __init__(self, port, block):
        self._port, self._block = port, block

    def register(self, pod, endpoint):
        self._post("/register", instance_id=pod, endpoint=endpoint, block_size=self._block)

    def unregister(self, pod):
        self._post("/unregister", instance_id=pod)

    def matched(self, pod, tokens, **named):
        """Return the leading tokens on the pod's GPU, how far its host memory continues them, and how far its disk."""
        found = self._post("/query", token_ids=tokens, **named)["instances"].get(str(pod))
        return (found["gpu"], found["cpu"], found["disk"]) if found else (0, 0, 0)

    def _post(self, route, **body):
        data, headers = json.dumps(body | {"model_name": "m"}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}{route}", data, headers)
        with urllib.request.urlopen(request, timeout=30) as response:
            return json.load(response)
