"""kvpool inside vLLM. Internal."""
