"""The memory behind the pool, and what the kernel knows of it.

Engines map the `pool_file` and the `shared_index`, and may outlive the daemon. So nothing here is ever unlinked or
shrunk, `capacity` is checked before a page is touched, and the `writer_lock` proves that a process is gone.
"""
