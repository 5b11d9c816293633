"""What kvpool does in an engine's scheduler: decide what to load and to save, and hold the leases for it.

`manager.PoolManager` tracks each request through a `view.RequestView`. The adapter drives it and these parts:

- `search` finds the prefix that the pool, its disk or a peer can supply. The manager leases it for the ranks to load.
- `fetch` says whether to wait for those or to compute, which takes as long as `prefill_speed` has learned.
- `saves` leases slots for computed blocks, orders their copies and commits them.
- `checkpoints` picks the recurrent states that are saved while a hybrid model decodes.
- `prefill_decode` says which side of a split saves a prompt, and `origin` keeps another model's blocks out.
- `loras` says which content of a LoRA adapter computed a request's blocks.

All but `PoolManager.open` runs on the scheduler's thread, where a wait delays every request. So a call to the sidecar
has a short deadline, a step has a budget for such calls, and whatever involves other machines is polled from step to
step. Time is read from a clock that the caller passes.
"""
