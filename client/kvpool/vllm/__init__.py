"""What ties kvpool to vLLM.

- `plugin` is vLLM's entry point. It checks the release, and has the connector added to the engine's configuration.
- `connector` has the class that vLLM loads by name, and `settings` what a user can set on it.
- `adapter` translates vLLM's internals for `kvpool.engine`, which has the logic.
- `releases` has whatever differs between vLLM's releases.

Import nothing here: `plugin` must load on any vLLM and any Python.
"""
