{{/* Objects have fixed names: one operator serves the whole cluster, and Helm then refuses a second release. */}}

{{- define "kvpool.selector" -}}
app.kubernetes.io/name: kvpool-operator
{{- end }}

{{- define "kvpool.labels" -}}
{{- $ours := dict
  "app.kubernetes.io/instance" .Release.Name
  "app.kubernetes.io/version" .Chart.AppVersion
  "app.kubernetes.io/managed-by" .Release.Service
}}
{{- $global := .Values.global.commonLabels | default dict }}
{{- mergeOverwrite $ours $global .Values.commonLabels (include "kvpool.selector" . | fromYaml) | toYaml }}
{{- end }}

{{/* An object's labels and annotations. Takes `root`, and optionally `labels` and `annotations`, which win. */}}
{{- define "kvpool.metadata" -}}
labels: {{- mergeOverwrite (include "kvpool.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- with mergeOverwrite (dict) .root.Values.commonAnnotations (.annotations | default dict) }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "kvpool.namespaceSelector" -}}
{{- with .Values.watchNamespaces -}}
{matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}
{{- else -}}
{}
{{- end }}
{{- end }}

{{- define "kvpool.image" -}}
{{- $repository := required "No kvpool image is published. Build the Dockerfile, push it, and pass --set image.repository=REPOSITORY --set image.tag=TAG" .Values.image.repository }}
{{- if contains "@" $repository }}
{{- fail "image.repository ends in a digest. Move what follows the @ to image.digest" }}
{{- end }}
{{- if regexMatch ":[^/]*$" $repository }}
{{- fail "image.repository ends in a tag. Move what follows the colon to image.tag" }}
{{- end }}
{{- with .Values.global.imageRegistry | default .Values.image.registry }}
{{- /* A first part with a dot or a port is a registry, and so is localhost. */}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "") }}
{{- end }}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- /* YAML reads a tag of digits as a float. A long one would be printed with an exponent, and 1.0 as 1. */}}
{{- if and (kindIs "float64" $tag) (lt (int64 $tag) 1000) }}
{{- fail "image.tag was read as a number, which could change it. Put it in quotes, or use --set-string" }}
{{- end }}
{{- printf "%s:%v" $repository (kindIs "string" $tag | ternary $tag (int64 $tag)) }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
