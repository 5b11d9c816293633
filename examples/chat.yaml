# Two vLLM replicas that share one KV cache. Each needs a GPU with 24 GB, and about 32Gi of host memory with its pool.
#
#   kubectl apply -f examples/chat.yaml
#   kubectl get kvpools --watch
apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: chat
spec:
  size: 16Gi
  # hugePageSize: 2Mi  # if your nodes have hugepages reserved
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 1} # so that a restart needs no third GPU
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels:
        app: chat
        kvpool.io/pool: chat # the only line that kvpool needs
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve, Qwen/Qwen3-4B-Instruct-2507, --max-model-len=32768, --enable-prompt-tokens-details]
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
  name: chat
spec:
  selector: {app: chat}
  ports:
    - {name: http, port: 8000}
