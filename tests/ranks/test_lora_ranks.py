"""What a rank reports of an adapter, in set-ups that no engine on a CPU runs."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.config import LoRAConfig
from vllm.lora import worker_manager
from vllm.lora.request import LoRARequest

from kvpool.protocol.bypass import Bypass
from kvpool.vllm.adapter.lora_ranks import LoraWatcher
from kvpool.vllm.connector import KVPoolConnector


@pytest.mark.parametrize("engines", [1, 2])
def test_an_adapter_has_no_content_where_other_engines_compute_its_experts(tmp_path, engines):
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    config = SimpleNamespace(lora_config=LoRAConfig(), parallel_config=SimpleNamespace(data_parallel_size=engines))
    watcher = LoraWatcher(config, 0, KVPoolConnector.config_reader.known)

    def load():
        worker_manager.get_adapter_absolute_path(str(tmp_path))
        return mock.Mock(loras={})

    watcher.load(LoRARequest("support", 1, str(tmp_path)), load)

    (report,) = watcher.loras.take_reports()
    assert (report.content == Bypass.LORA_UNIDENTIFIED) == (engines > 1)
