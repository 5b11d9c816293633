{{- include "kvpool.fillDefaults" . }}
{{- if .Values.crds.enabled }}
{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $kept := .Values.crds.keep | ternary (dict "helm.sh/resource-policy" "keep") (dict) }}
apiVersion: {{ $crd.apiVersion }}
kind: {{ $crd.kind }}
metadata:
  name: {{ $crd.metadata.name }}
  {{- include "kvpool.metadata" (dict "root" $ "annotations" $kept) | nindent 2 }}
spec: {{- toYaml $crd.spec | nindent 2 }}
{{- end }}
