"""Keep a request's blocks apart from those of others in vLLM's own prefix cache."""

from vllm.v1.request import Request


def set_apart(request: Request, salt: str) -> None:
    """Call this before vLLM has looked `request` up. `salt` must cover the request's own."""
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
