{{- if .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvpool-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvpool.monitoringLabels" (list . (dict "grafana_dashboard" "1")) | nindent 4 }}
data:
  kvpool.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
