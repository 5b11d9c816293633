{{- include "kvpool.fillDefaults" . }}
{{- if .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-dashboard
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $ "labels" (merge (dict) $.Values.monitoring.labels (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  kvpool.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
