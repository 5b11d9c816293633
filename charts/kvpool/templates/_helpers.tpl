{{/* Objects have fixed names: one operator serves the whole cluster, and Helm then refuses a second release. */}}

{{- define "kvpool.selector" -}}
app.kubernetes.io/name: kvpool-operator
{{- end }}

{{- define "kvpool.labels" -}}
{{ include "kvpool.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kvpool.image" -}}
{{- $repository := required "No kvpool image is published. Build the Dockerfile, push it, and pass --set image.repository=REPOSITORY --set image.tag=TAG" .Values.image.repository }}
{{- if regexMatch ":[^/]*$" $repository }}
{{- fail "image.repository ends in a tag. Move what follows the colon to image.tag" }}
{{- end }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* YAML reads a tag of digits as a float. A long one would be printed with an exponent, and 1.0 as 1. */}}
{{- if and (kindIs "float64" $tag) (lt (int64 $tag) 1000) }}
{{- fail "image.tag was read as a number, which could change it. Put it in quotes, or use --set-string" }}
{{- end }}
{{- printf "%s:%v" $repository (kindIs "string" $tag | ternary $tag (int64 $tag)) }}
{{- end }}
