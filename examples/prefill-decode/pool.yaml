apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: pd
spec:
  size: 16Gi
  reclaim:
    policy: two-class
