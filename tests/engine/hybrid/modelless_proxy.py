"""The tests' handle on an engine with no model, which runs in a process of the rig."""

import functools

from harness.engine.nursery import MODELS
from harness.support import eventually

HYBRID = {"attention": 4, "state": 4}


class Modelless:
    """Passes each call on to a `modelless.ModellessEngine` in `process`."""

    def __init__(self, process, sidecar, keep=2, *, groups=HYBRID, **options):
        """With `keep` None, the engine's environment decides."""
        extra = {"socket": sidecar.socket} | ({} if keep is None else {"decode_checkpoints": keep})
        self._process = process
        self._engine = self._call("start", str(MODELS / "dense"), by_hand(**extra), groups=groups, **options)
        eventually(self.ready)

    def __getattr__(self, method):
        return functools.partial(self._call, "invoke", self._engine, method)

    def _call(self, function, *args, **named):
        return self._process.call(f"tests.engine.hybrid.modelless:{function}", *args, **named)


def by_hand(**extra):
    return {
        "kv_connector": "KVPoolConnector",
        "kv_connector_module_path": "kvpool.vllm.connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
