# A StatefulSet gives each engine a name of its own, by which the proxy takes them in turn.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decode
spec:
  replicas: 2
  serviceName: decode
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: pd, role: decode}
  template:
    metadata:
      labels:
        app: pd
        role: decode
        kvpool.io/pool: pd # the only line that kvpool needs: it takes the role from kv_role
    spec:
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-4B-Instruct-2507
            - --max-model-len=32768
            - --enable-prompt-tokens-details
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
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
  name: decode
spec:
  clusterIP: None
  selector: {app: pd, role: decode}
  ports:
    - {name: http, port: 8000}
