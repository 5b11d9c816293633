apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-proxy
spec:
  selector:
    matchLabels: {app: pd, role: proxy}
  template:
    metadata:
      labels: {app: pd, role: proxy}
    spec:
      containers:
        - name: proxy
          image: vllm/vllm-openai:v0.36.0
          command: [python3, /proxy/proxy.py, --host=0.0.0.0, --port=8000]
          args: # an engine that is not there is skipped
            - --prefill=http://prefill-0.prefill:8000
            - --prefill=http://prefill-1.prefill:8000
            - --decode=http://decode-0.decode:8000
            - --decode=http://decode-1.decode:8000
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: proxy, mountPath: /proxy}
      volumes:
        - name: proxy
          configMap: {name: pd-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: pd-proxy
spec:
  selector: {app: pd, role: proxy}
  ports:
    - {name: http, port: 8000}
