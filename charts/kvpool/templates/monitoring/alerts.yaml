{{- if .Values.monitoring.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kvpool
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpool.monitoringLabels" (list . dict) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
