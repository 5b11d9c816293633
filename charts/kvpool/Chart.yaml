apiVersion: v2
name: kvpool
description: One shared KV cache for a fleet of vLLM pods
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
