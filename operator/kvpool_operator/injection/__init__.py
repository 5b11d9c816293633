"""Add the sidecar to a pod that is being created, and the plugin to its engines.

`webhook` reads what is needed from the API server; the other modules do no I/O. `pod_settings` decides whether the pod
can join and with which settings, and `inject` edits the pod with the parts that the remaining modules build.
`pool_numbers` is the one hook on a KVPool itself.

Invariant: no pod is refused. One that cannot join is admitted as it is, with a warning that names cause and cure.
"""
