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
  labels: {{- include "kvpool.monitoringLabels" (list $ dict) | nindent 4 }}
spec:
  namespaceSelector: {any: true}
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
{{- end }}
