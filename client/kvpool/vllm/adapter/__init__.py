"""The code that all adapters share. It translates vLLM's internals for `kvpool.engine`.

It is written for what the newest releases have in common, and imports only what every release has. The adapters in
`kvpool.vllm.releases` override it where theirs differ.

kvpool builds on vLLM's offloading connector, which knows the cache groups, matches prefixes and reaches the ranks.
`pool_spec` makes the pool its storage. `rank_connector` and `connector` subclass it, and use the rest:

- Before the engine starts, `injection` adds the connector to its configuration, unless one of the `refusals` applies.
- For the fingerprint, `fingerprint` gathers `weight_sources`, `rank_facts`, `model_reads` and `factors`. `known`
  classifies each of vLLM's settings. Through `config`, each adapter says how its releases differ in all of this.
- In the scheduler, `views` shows requests and cache groups to the engine package, `offloading_manager` answers lookups
  and loads, `save_collector` finds what to save, `scheduler_hooks` wraps the scheduler, and `nixl` sets apart what is
  pulled from another model. `wrapping` takes the calls of a scheduler or an engine core to that engine's hooks.
- In each rank, `pages` and `kv_heads` describe the cache, `worker` and `kernels` copy, `early_flush` ends copies in
  time, and `weight_changes` watches the model.
- For routers, `kv_events` announces the pool's blocks among the engine's own.
- For LoRA adapters, `lora_ranks` sees what each rank loads, and `lora_requests` ties that to the scheduler's requests.
- For data parallel ranks that share their experts, `expert_group` compares their models.
- For sleep mode, `engine_sleep` keeps the pool's blocks, and `rank_sleep` ends the copies and compares the weights.
"""
