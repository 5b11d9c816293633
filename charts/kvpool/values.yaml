# As a parent chart passes them on. Any other key is refused, unless this chart is a dependency.
global:
  imageRegistry: "" # wins over image.registry
  imagePullSecrets: []
  commonLabels: {}
  priorityClassName: ""

# One image runs the operator, the metaservers and the sidecars. In a checkout, build the Dockerfile and push it.
image:
  registry: "" # replaces the one that the repository begins with, if any
  repository: ""
  tag: "" # by default the chart's appVersion
  digest: "" # sha256:..., which decides whatever the tag is
  pullPolicy: IfNotPresent

crds:
  enabled: true # or apply crds/kvpools.yaml yourself
  keep: true # deleting the CRD deletes every KVPool

# The namespaces that the operator serves, and has rights in. Empty is all.
watchNamespaces: []

# On every object of the chart.
commonLabels: {}
commonAnnotations: {}

# Every replica admits pods, and one reconciles.
replicaCount: 2
podDisruptionBudget:
  enabled: true # with maxUnavailable 1, unless you set that or minAvailable

# From here to the tolerations, for the operator's own pods. A pool has its own, under spec.sidecar and spec.metaserver.
podLabels: {}
podAnnotations: {}
priorityClassName: ""
affinity: {}
topologySpreadConstraints: # one without a labelSelector is given the operator's
  - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
containerSecurityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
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
