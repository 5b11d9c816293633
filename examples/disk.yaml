# A KVPool with a disk that outlives its pods, so that they can scale to zero and come back warm. Use it in place of the
# pool in chat.yaml, and give that Deployment's pods a group, so that the sidecar may write to the volume:
#
#   securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: chat
spec:
  size: 16Gi
  disk:
    size: 500Gi # per pod
    volume:
      persistentVolumeClaim: {claimName: chat-cache}
      # emptyDir: {}  # instead, for the node's own disk. It needs no claim and no fsGroup, but ends with its pod.
    # writeRate: 200Mi  # bytes a second per pod, as a day's mean; by default three times `size` a day
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: chat-cache
spec:
  accessModes: [ReadWriteMany] # all pods mount it. ReadWriteOnce will do only if they run on one node.
  storageClassName: shared-nvme # one of your cluster's
  resources:
    requests: {storage: 1500Gi} # for two pods, and a third in a rollout
