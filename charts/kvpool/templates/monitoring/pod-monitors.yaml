{{- include "kvpool.fillDefaults" . }}
{{- if .Values.monitoring.podMonitor }}
{{- /* Two, since one selector cannot say "or". For each job: its pods' selector, and the label that names their pool. */}}
{{- $jobs := dict
  "kvpool-sidecar" (list "matchExpressions: [{key: kvpool.io/pool, operator: Exists}]" "kvpool_io_pool")
  "kvpool-metaserver" (list "matchLabels: {app.kubernetes.io/name: kvpool-metaserver}" "app_kubernetes_io_instance")
}}
{{- range $job, $pods := $jobs }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $job }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $ "labels" $.Values.monitoring.labels) | nindent 2 }}
spec:
  namespaceSelector: {{ empty $.Values.watchNamespaces | ternary (dict "any" true) (dict "matchNames" $.Values.watchNamespaces) | toJson }}
  selector:
    {{ first $pods }}
  podMetricsEndpoints:
    - port: kvpool-admin
      relabelings:
        # The sidecar starts after the pod's own init containers, which may download a model for an hour.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
        - {action: replace, targetLabel: pool, sourceLabels: [__meta_kubernetes_pod_label_{{ last $pods }}]}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvpool-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $ "labels" $.Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvpool.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: kvpool-admin
      honorLabels: true # what it says of a pool has that pool's namespace
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvpool-operator}
{{- end }}
