{{- include "kvpool.fillDefaults" . }}
{{- if .Values.monitoring.alerts }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kvpool
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $ "labels" $.Values.monitoring.labels) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
