"""How long an engine is taken to work on a request. A trace has only arrivals."""

_START_MS = 100
_PREFILL_TOKENS_PER_MS = 20
_DECODE_MS_PER_TOKEN = 20


def prefill_ms(input_length: int) -> int:
    return _START_MS + input_length // _PREFILL_TOKENS_PER_MS


def decode_ms(output_length: int) -> int:
    """Even the shortest answer outlasts the saving of its prompt, so a session's next turn can find that."""
    return _START_MS + output_length * _DECODE_MS_PER_TOKEN
