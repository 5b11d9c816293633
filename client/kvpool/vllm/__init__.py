"""All that runs inside vLLM. Import nothing here: `plugin` must load on any vLLM and any Python."""
