# One image runs the operator, the metaservers and the sidecars. None is published: build the Dockerfile and push it.
image:
  repository: ""
  tag: "" # by default the chart's appVersion
  pullPolicy: IfNotPresent

# These four are for the operator's own pod. A pool has its own, under spec.sidecar and spec.metaserver.
imagePullSecrets: []
resources:
  requests: {cpu: 50m, memory: 160Mi}
  limits: {memory: 384Mi}
nodeSelector: {}
tolerations: []

# Let cert-manager issue the webhook's certificate. Otherwise Helm makes one, and keeps it on upgrades.
certManager:
  enabled: false

monitoring:
  podMonitor: false
  dashboard: false
  alerts: false
  labels: {}
