{{- include "kvpool.fillDefaults" . }}
{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kvpool-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  {{- omit .Values.podDisruptionBudget "enabled" | default (dict "maxUnavailable" 1) | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow # a replica that does not work must not hold up a drain
  selector:
    matchLabels: {{- include "kvpool.selector" . | nindent 6 }}
{{- end }}
