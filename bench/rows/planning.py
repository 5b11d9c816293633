"""The interpreter's cost of a GPU job, for one rank of Llama 70B at TP 8. Needs vLLM on the CPU, and no GPU."""

import json
import os
import subprocess
from collections.abc import Iterator

from bench.results import OURS, Check, Row, require
from bench.scale import Scale
from bench.testbed import ROOT
from harness.engine.nursery import RIG

_NAME = "Llama 70B at TP 8"
_BLOCK_TOKENS = 16
_JOBS = [("save", 1, "one block's save", 50), ("load", 8192 // _BLOCK_TOKENS, "a load of 8,192 tokens", 1000)]
_PARTS = {"queued": OURS, "woken": "on a thread just woken", "submit": "submitting", "vllm": "vLLM's own addresses"}


def measure(scale: Scale) -> Iterator[Row]:
    order = {"jobs": [job[:2] for job in _JOBS], "rounds": scale.rounds, "repeats": scale.calls_per_round}
    command = [str(RIG), "exec", "python", "-m", "bench.inside_rank", json.dumps(order)]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'client'}:{ROOT}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    require(done.returncode == 0, done.stderr[-3000:])
    taken = json.loads(done.stdout.splitlines()[-1])
    for (*_, title, most), job in zip(_JOBS, taken, strict=True):
        samples = {name: job[part] for part, name in _PARTS.items()}
        yield Row(f"{_NAME}, planning {title}", "µs", samples, [Check(at_most=most)])
    calls = float(max(job["calls"] for job in taken))
    yield Row(f"{_NAME}, batch copies for one such job", "at most", {OURS: [calls]}, [Check(at_most=1)])
