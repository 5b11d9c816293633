# None is critical: a sick cache costs recomputation, and fails no request. Each `for` outlasts a normal start or rollout.
groups:
  - name: kvpool
    rules:
      - alert: KVPoolSidecarDown
        expr: up{job="kvpool-sidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar of {{ $labels.namespace }}/{{ $labels.pod }} does not answer Prometheus.
          description: >-
            Read kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }} -c kvpool. If it is serving, let Prometheus
            reach the port kvpool-admin in your NetworkPolicies.

      - alert: KVPoolMemoryUnavailable
        expr: kvpool_pool_allocated == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The sidecar of {{ $labels.namespace }}/{{ $labels.pod }} cannot get its memory, so it caches nothing.
          description: >-
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} names the limit. Raise it, or lower
            spec.size.

      - alert: KVPoolEngineNotAttached
        expr: kvpool_engines == 0 and kvpool_pool_allocated == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No engine uses the pool in {{ $labels.namespace }}/{{ $labels.pod }}.
          description: >-
            The plugin stood down, was refused or was never loaded.
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} says which, and the cure.

      - alert: KVPoolMetaserverUnreachable
        expr: count by (namespace, pool) (kvpool_metaserver_connected == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.namespace }}/{{ $labels.pool }}, {{ $value }} of the sidecars have only local hits.
          description: >-
            They cannot reach the metaserver. kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }}
            says whether it is down or they are cut off.

      - alert: KVPoolTransportDown
        expr: kvpool_transport_up == 0 and kvpool_pool_allocated == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: NIXL does not start in {{ $labels.namespace }}/{{ $labels.pod }}, so it shares nothing.
          description: Check the UCX_* variables in spec.sidecar.env; for RDMA, also the device and locked memory.

      - alert: KVPoolPeerFetchesFailing
        expr: rate(kvpool_failed_fetches_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Fetches from peers keep failing in {{ $labels.namespace }}/{{ $labels.pod }}.
          description: >-
            kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }} -c kvpool names the peer. Allow the sidecars'
            ports between the pool's pods.

      - alert: KVPoolFingerprintsDiffer
        expr: max by (namespace, pool) (kvpool_fingerprints) > 1 # within one release, so an upgrade of vLLM is none
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pool }} is split into {{ $value }} groups that share nothing."
          description: >-
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} names the setting that differs. Start
            the engines alike, or give each kind its own pool.

      - alert: KVPoolNoHits
        expr: >-
          sum by (namespace, pool) (rate(kvpool_misses_total[10m])) > 0
          and sum by (namespace, pool) (rate(kvpool_hits_total[10m])) == 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Every lookup in {{ $labels.namespace }}/{{ $labels.pool }} has missed for an hour.
          description: >-
            If kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} shows Sharing, then prompts do not
            repeat, or are evicted before they do. kvpool simulate finds the size that a trace needs.

      - alert: KVPoolDiskUnhealthy
        expr: kvpool_disk_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.namespace }}/{{ $labels.pod }} is in trouble, so it caches less.
          description: >-
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} gives the cause and the cure.

      - alert: KVPoolWriteRateCostsHits
        expr: max by (namespace, pool) (kvpool_write_rate_costs_hits) == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pool }} misses blocks that writeRate has kept from its disks."
          description: >-
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} says what that costs. Raise
            spec.disk.writeRate, if the drives can take the wear.

      - alert: KVPoolHandOverCutShort
        expr: max by (namespace, pool) (kvpool_hand_over_grace_seconds_needed) > 0 # it stays up for an hour
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A pod that left {{ $labels.namespace }}/{{ $labels.pool }} had too little time to hand over its blocks.
          description: >-
            Make terminationGracePeriodSeconds in the pod template at least {{ $value }}, and raise or remove
            spec.handOverSeconds if it is set. kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }}
            says what each pod lost.

      - alert: KVPoolPodsWithoutSidecar
        expr: max by (namespace, pool) (kvpool_pods_without_sidecar) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Of the pods labelled for {{ $labels.namespace }}/{{ $labels.pool }}, {{ $value }} run without a sidecar.
          description: >-
            kubectl describe kvpool -n {{ $labels.namespace }} {{ $labels.pool }} names them and the cause. If there is
            no such KVPool, create it. Then restart their workload.

      - alert: KVPoolOperatorDown
        expr: absent(up{job="kvpool-operator"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica of kvpool's operator answers Prometheus.
          description: >-
            If none runs, new pods get no sidecar. See kubectl get pods -A -l app.kubernetes.io/name=kvpool-operator.

      - alert: KVPoolOperatorReplicaDown
        expr: up{job="kvpool-operator"} == 0 and on () up{job="kvpool-operator"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The operator's replica {{ $labels.namespace }}/{{ $labels.pod }} does not answer Prometheus.
          description: Another does its work. Read kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }}.

      - alert: KVPoolOperatorNotReconciling
        expr: >-
          max by (namespace) (kvpool_operator_leader) == 0
          or max by (namespace) (kvpool_operator_failing_pools) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The operator in {{ $labels.namespace }} leaves KVPools with a stale status.
          description: >-
            No replica holds its Lease, or the API server refuses its calls. Read
            kubectl logs -n {{ $labels.namespace }} -l app.kubernetes.io/name=kvpool-operator.
