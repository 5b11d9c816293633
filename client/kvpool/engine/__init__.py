"""What kvpool does inside an inference engine, in terms that do not depend on the engine's release.

An engine has one scheduler, which decides, and one or more ranks, which hold the device's cache.

- `scheduler` finds a request's prefix in the pool, leases slots, and commits what was saved. It moves no bytes.
- `copies` moves the bytes in each rank, between the device and the mapped pool. It asks the sidecar for nothing.
- `events` tells routers which of the blocks that the engine has used are in the pool.
- `weights` names the model's weights and LoRA adapters, and `digests` stands in for facts that may be secrets.
- `lora_content` is what the scheduler and its ranks tell each other about those adapters.
- `job_slots` is what the scheduler tells its ranks, and `side_rule` says whether prefill or decode saves a prompt.

Nothing here imports vLLM or `kvpool.vllm`. That package's adapter calls this one, and describes requests, cache groups
and pages in the plain types that are defined here. So another release of vLLM needs another adapter and no more, and
this logic can be tested with no engine.

Import nothing in this file: the plugin loads `stand_down` on any Python.
"""
