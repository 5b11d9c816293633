"""The adapter for vLLM 0.35: the only code that knows vLLM's internals. It translates them for `kvpool.engine`.

kvpool builds on vLLM's offloading connector, which knows the cache groups, matches prefixes and reaches the ranks.
`connector` subclasses it, and uses the rest:

- Before the engine starts, `injection` adds the connector to its configuration, unless one of the `refusals` applies.
- For the fingerprint, `fingerprint` gathers `weight_sources`, `rank_facts`, `model_reads` and `factors`. `known`
  classifies each of vLLM's settings.
- In the scheduler, `views` shows requests and cache groups to the engine package, `offloading_manager` answers lookups
  and loads, `save_collector` finds what to save, `scheduler_hooks` wraps the scheduler, and `nixl` sets apart what is
  pulled from another model.
- In each rank, `pages` and `kv_heads` describe the cache, `worker` and `kernels` copy, `early_flush` ends copies in
  time, and `weight_changes` watches the model.

Two names are used from outside: `connector` by `kvpool.vllm.connector`, and `injection` by the plugin.
"""
