"""What ties kvpool to vLLM.

- `plugin` is vLLM's entry point. It checks the release, and has the connector added to the engine's configuration.
- `connector` has the class that vLLM loads by name, and `settings` what a user can set on it.
- `adapter` has every name of vLLM's that may differ between releases. The logic that it drives is `kvpool.engine`.

Import nothing here: `plugin` must load on any vLLM and any Python.
"""
