"""What kvpool does in each rank: copy the rank's own pages between the device's cache and the pool, which it maps.

A page is one layer's part of a block, and a job is one save or one load.

- `slot_layout` says where in a slot each rank's pages go.
- `jobs` runs the scheduler's jobs in the background, and checks their leases.
- `plan` turns a job into arrays of sources, destinations and sizes, in the same way for any device.
- `device` executes a plan: on a CPU by `host_copy`, and on a GPU by one batch copy.
- `pinning` pins the pool for a GPU, through `cuda_driver`. The GPU must be NVIDIA's.

Nothing is staged. The only device memory taken is the Triton kernel's copy of a plan (1 MB for 8,192 tokens of
Llama 70B), and the block numbers of a failed load. Each rank maps the whole pool, so on ordinary pages its page tables
take 1/512 of the pool's size from the engine's memory.

These modules need numpy and at most torch, so `make test-gpu` runs where vLLM is not installed.
"""
