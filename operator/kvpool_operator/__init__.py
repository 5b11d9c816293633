"""The Kubernetes operator and its injection webhook. Internal.

It has two jobs. For each KVPool, a `reconciler` keeps the pool's `resources` in place and writes its `status`. For each
new pod with the pool's label, `injection` adds the sidecar. `app` connects both to kopf, and `kube` to the API server.

Every replica admits pods. The winner of the `election` alone runs the reconcilers, which `pools` starts and stops.

`install` and `engine_startup` run in the user's pod instead, and import nothing of the rest.

The operator never restarts a user's pod, puts a finalizer on anything, or reads a Secret.
"""
