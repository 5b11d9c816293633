"""The adapter for vLLM 0.34."""
