# The prefill/decode example at 1P1D, with a small model and no GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../examples/prefill-decode]
patches:
  - target: {kind: KVPool}
    patch: |-
      - {op: replace, path: /spec/size, value: 256Mi}
  - target: {kind: StatefulSet}
    patch: |-
      - {op: replace, path: /spec/replicas, value: 1}
      - {op: remove, path: /spec/template/spec/containers/0/resources}
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: HuggingFaceTB/SmolLM2-135M-Instruct}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: --max-model-len=1024}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --dtype=float32}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enforce-eager}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --block-size=32}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-cache-memory-bytes=134217728}
