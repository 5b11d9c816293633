# Two prefill and two decode engines that share one KV cache, behind a round-robin proxy. It needs four GPUs.
#
#   kubectl apply -k examples/prefill-decode
#   kubectl port-forward service/pd-proxy 8000
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pool.yaml, prefill.yaml, decode.yaml, proxy.yaml]
configMapGenerator:
  - name: pd-proxy
    files: [proxy.py]
