"""Compare reclaim policies by playing a workload under each: the work of `kvpool replay` and `kvpool simulate`.

One driver takes the part of the router and the engines, on a virtual clock. It calls a `Cluster`, which is either
live daemons or their pool and directory classes alone. Only that differs between the two commands, so a replay checks
what a simulation predicts. No policy's rules are written here: a policy is a name in the registry.

Each line imports only from those below it:

- `chart`, `report` (with `disk_report`) and `sizing` turn the results into a picture, tables and a `spec.size`.
- `live` runs a study on daemons, which `live_nodes` starts and stops.
- `cases` defines a study, and runs it in simulation.
- `rollout` says when nodes are replaced.
- `simulated` (with `simulated_node`, `simulated_disk` and `number_index`) and `belady` are clusters with no process.
- `driver` plays one workload on one cluster.
- `trace` reads a workload from a file, and `topology` assigns its requests to nodes.
- `workload` defines the requests, and has the built-in ones.
"""
