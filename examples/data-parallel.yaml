# Wide expert parallelism in llm-d's shape: sixteen data parallel ranks in two pods, each rank with a GPU and a port.
# It needs the LeaderWorkerSet controller, two nodes with eight H200s each, and a router that knows every rank's port.
# Add the RDMA devices that the experts' traffic needs on your cluster.
#
# NOT RUN as it is: the same shape has run with two ranks on a CPU, without --enable-expert-parallel.
apiVersion: kvpool.io/v1alpha1
kind: KVPool
metadata:
  name: wide-ep
spec:
  size: 256Gi # for each pod, so eight ranks share it
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: wide-ep
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    workerTemplate: # the leader's too. If you add a leaderTemplate, give it the label as well.
      metadata:
        labels:
          app: wide-ep
          kvpool.io/pool: wide-ep # the only line that kvpool needs
      spec:
        terminationGracePeriodSeconds: 120 # for a leaving pod to hand over 256Gi, at 20 Gbit/s
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.36.0
            command: [sh, -c]
            args:
              - >-
                exec vllm serve deepseek-ai/DeepSeek-R1-0528
                --enable-prompt-tokens-details
                --enable-expert-parallel
                --data-parallel-multi-port-external-lb
                --data-parallel-size=$((LWS_GROUP_SIZE * 8))
                --data-parallel-size-local=8
                --data-parallel-start-rank=$((LWS_WORKER_INDEX * 8))
                --data-parallel-address=$LWS_LEADER_ADDRESS
                --data-parallel-rpc-port=5555
                --data-parallel-supervisor-port=8100
                --port=8000
            ports:
              - {name: rank-0, containerPort: 8000}
              - {name: rank-1, containerPort: 8001}
              - {name: rank-2, containerPort: 8002}
              - {name: rank-3, containerPort: 8003}
              - {name: rank-4, containerPort: 8004}
              - {name: rank-5, containerPort: 8005}
              - {name: rank-6, containerPort: 8006}
              - {name: rank-7, containerPort: 8007}
              - {name: supervisor, containerPort: 8100}
            readinessProbe:
              httpGet: {path: /health, port: supervisor}
              timeoutSeconds: 5
            resources:
              requests: {memory: 512Gi}
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory}
