# Two vLLM replicas behind vllm-router, which sends each request to the pod that holds most of its prompt, on the GPU
# or in the pool. Each replica needs a GPU with 24 GB, and about 32Gi of host memory with its pool.
#
#   kubectl apply -f examples/router.yaml
#   kubectl port-forward service/routed 8000
apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: routed
spec:
  size: 16Gi
---
# A StatefulSet gives each engine a name of its own, by which the router knows it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  replicas: 2
  serviceName: engine
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: routed, role: engine}
  template:
    metadata:
      labels:
        app: routed
        role: engine
        kvpool.io/pool: routed
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-4B-Instruct-2507
            - --max-model-len=32768
            - --block-size=32 # as the router is told below
            - --enable-prompt-tokens-details
            - --enable-scale-out # the router has an engine turn each chat into tokens
            - >-
              --kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557",
              "replay_endpoint": "tcp://*:5558"}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  clusterIP: None
  publishNotReadyAddresses: true # so that the router is subscribed before an engine's first event
  selector: {app: routed, role: engine}
  ports:
    - {name: http, port: 8000}
---
# The events contain every prompt, and vLLM gives them to whoever connects. So only the router may reach the engines,
# and only their sidecars each other. Add a rule for your Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: {app: routed, role: engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: routed, role: router}
    - from:
        - podSelector:
            matchLabels: {kvpool.io/pool: routed}
      ports:
        - {port: 7471, endPort: 7479}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: routed, role: router}
  template:
    metadata:
      labels: {app: routed, role: router}
    spec:
      initContainers: # for production, build an image with this package
        - name: install
          image: python:3.11-slim
          command: [pip, install, --target=/router, vllm-router==0.1.17]
          volumeMounts:
            - {name: router, mountPath: /router}
      containers:
        - name: router
          image: python:3.11-slim
          command: [python3, -m, vllm_router.launch_router, --host=0.0.0.0, --port=8000]
          args:
            - --policy=kv_aware
            - --kv-penalty-host=0.95
            - --kv-event-block-size=32
            - --kv-event-model=chat
            - --kv-event-source=http://engine-0.engine:8000=tcp://engine-0.engine:5557
            - --kv-event-source=http://engine-1.engine:8000=tcp://engine-1.engine:5557
            - --kv-event-replay-source=http://engine-0.engine:8000=tcp://engine-0.engine:5558
            - --kv-event-replay-source=http://engine-1.engine:8000=tcp://engine-1.engine:5558
            - --worker-startup-check-interval=5
            - --worker-startup-timeout-secs=1800
            - --health-check-interval-secs=5
            - --worker-urls
            - http://engine-0.engine:8000
            - http://engine-1.engine:8000
          env:
            - {name: PYTHONPATH, value: /router}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: router, mountPath: /router}
      volumes:
        - name: router
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: routed
spec:
  selector: {app: routed, role: router}
  ports:
    - {name: http, port: 8000}
