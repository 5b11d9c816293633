# NOT RUN: no RDMA hardware was at hand. This follows the documentation of UCX and of NVIDIA's RDMA device plugin.
#
# Only mlx5 devices work. If a sidecar falls back on TCP, the KVPool gets the Event RdmaUnused.
apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: chat
spec:
  size: 64Gi
  hugePageSize: 2Mi
  sidecar:
    resources:
      limits:
        rdma/hca_shared_devices_a: 1 # the name is set in your device plugin's configuration
    env:
      - {name: UCX_TLS, value: "rc,tcp"}
      - {name: UCX_NET_DEVICES, value: "mlx5_0:1,eth0"}
      - {name: RDMAV_HUGEPAGES_SAFE, value: "1"}
    # RDMA locks the whole pool in memory. IPC_LOCK allows that for root only, so the pod no longer meets the
    # `restricted` or `baseline` level. Leave this out if the nodes give containers an unlimited memlock.
    securityContext:
      runAsUser: 0
      capabilities:
        add: [IPC_LOCK]
