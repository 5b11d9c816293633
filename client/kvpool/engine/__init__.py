"""What kvpool does inside an engine, apart from vLLM."""
