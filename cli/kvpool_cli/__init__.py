"""The `kvpool` command: it starts the daemons, and compares reclaim policies on a workload. Internal.

Each part imports only those below it:

- `main` finds the command, and turns a user's mistake into one line.
- `commands` reads the flags, and does all the printing.
- `replay` plays a workload on simulated or live nodes, and reports the results.
- `local` runs daemons as child processes, and `svg` builds a picture. The benchmarks use both as well.
"""
