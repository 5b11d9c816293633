"""A disk under the pool's memory. It only ever holds copies, so whatever goes wrong here costs a recompute.

Blocks lie encrypted in `segment` files, whose bytes `format` defines, in a `folder` that several pods may share. A file
belongs to the pod that has it locked, and `adoption` chooses among those that belong to none.

The `store` has this pod's files and their index. One `worker` thread has the `tenancy` look after the files, and the
`writer` write what memory is about to drop, within an `allowance`. `source` lets fetches read the disk. Both move their
bytes on `lanes` of threads, and `health` says what is wrong. `idle` has those who wait for the writer.

No slot of the pool is leased to a thread that waits for the disk, and no lock is held by one that the pool needs.
"""
