"""The pool's bookkeeping: which key is in which slot, who has it leased, and what is evicted next.

It does no I/O, reads no clock and knows no thread, so the daemon, the simulator and the model tests run the same code.
In the daemon, a pool that is in service is reached only through `LocalPool`.

From the bottom: `recency` orders slots, `slots` moves them through their states, `block_pool` applies the policy and
queues `changes`, and `checkpoints` and `leases` add who holds what. `counts` and `reports` follow the changes.
`resets` decides what an engine's reset removes, and `reset_times` keeps when. `inventory` lists a leaving pool's blocks
as `offers`, and `admission` finds room for them in another.

`write_behind` finds the blocks that a disk should have, and `disk_index` is the disk's own bookkeeping, which
`disk_reports` and `disk_journal` follow. All followers queue what they have yet to tell in a `backlog`.
"""
