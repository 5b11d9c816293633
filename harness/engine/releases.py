"""The releases of vLLM that the CPU rig has, and the one in use."""

import os
import subprocess
from pathlib import Path

_RIG = Path(__file__).parents[2] / "tests/rigs/engine/engine"

RELEASES = tuple(subprocess.check_output([_RIG, "releases"], text=True).split())  # oldest first
RELEASE = os.environ.get("KVPOOL_ENGINE_VLLM") or RELEASES[-1]
