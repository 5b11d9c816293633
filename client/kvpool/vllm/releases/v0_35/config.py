"""How the configuration of vLLM 0.35 is read."""

from kvpool.vllm.adapter.config import ConfigReader
from kvpool.vllm.releases.v0_35.known import KNOWN


class Reader(ConfigReader):
    known = KNOWN
