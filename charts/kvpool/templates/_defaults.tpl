{{/*
Give its default to each value that the templates cannot do without. Helm leaves one out if it is set to null, and under
--reuse-values if the installed chart did not have it. Every template begins with this.
*/}}
{{- define "kvpool.fillDefaults" -}}
{{- range $name, $default := include "kvpool.defaults" . | fromYaml }}
{{- if kindIs "invalid" (index $.Values $name) }}
{{- $_ := set $.Values $name $default }}
{{- else if has $name (list "crds" "podDisruptionBudget") }}
{{- $given := get $.Values $name }}
{{- range $field, $value := $default }}
{{- if not (hasKey $given $field) }}{{ $_ := set $given $field $value }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* As in values.yaml, which a template cannot read. */}}
{{- define "kvpool.defaults" -}}
global: {}
crds: {enabled: true, keep: true}
commonLabels: {}
commonAnnotations: {}
replicaCount: 2
podDisruptionBudget: {enabled: true}
affinity: {}
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
containerSecurityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
imagePullSecrets: []
{{- end }}
