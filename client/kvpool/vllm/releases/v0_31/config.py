"""How the configuration of vLLM 0.31 to 0.33 is read."""

from kvpool.vllm.releases.v0_31.known import KNOWN
from kvpool.vllm.releases.v0_34 import config as newer


class Reader(newer.Reader):
    known = KNOWN
    draft_fields = ("index_share_for_mtp_iteration", "kv_cache_dtype", "quantization")
