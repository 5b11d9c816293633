"""The releases of vLLM that the CPU rig has, the one in use, and the tiny models that each can run."""

import os
import subprocess
from pathlib import Path

_RIG = Path(__file__).parents[2] / "tests/rigs/engine/engine"

RELEASES = tuple(subprocess.check_output([_RIG, "releases"], text=True).split())  # oldest first
RELEASE = os.environ.get("KVPOOL_ENGINE_VLLM") or RELEASES[-1]

# The oldest release whose own CPU code runs the model with prefix caching. A model not listed runs on all.
_FIRST_RELEASE = {}


def runs(model, release=RELEASE):
    """Return whether the release can run the tiny model on a CPU, with or without kvpool."""
    return RELEASES.index(release) >= RELEASES.index(_FIRST_RELEASE.get(model, RELEASES[0]))
