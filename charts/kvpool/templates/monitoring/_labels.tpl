{{/* The user's labels win, since Prometheus and Grafana select by them. Takes the root context and extra labels. */}}
{{- define "kvpool.monitoringLabels" -}}
{{- $root := first . }}
{{- merge (dict) $root.Values.monitoring.labels (last .) (include "kvpool.labels" $root | fromYaml) | toYaml }}
{{- end }}
