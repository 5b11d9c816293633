"""Run a metaserver and sidecars as child processes on loopback, for `kvpool replay`, the benchmarks and the tests.

They are started by the same commands as in a pod, and watched through their admin APIs, so what is measured or tested
is what users run. `fleet` gives each a folder and ports (`ports`), and returns a handle on it (`processes`).

Invariant: a closed `Fleet` leaves no process and no file behind.
"""
