{{- /* What the schema cannot refuse with a cure. Helm renders its templates from the last name to the first. */}}
{{- if not (hasKey .Values "crds") }}
{{- fail "The chart's newer values are missing. Upgrade with --reset-then-reuse-values, not --reuse-values" }}
{{- end }}
{{- $known := list "imageRegistry" "imagePullSecrets" "commonLabels" "priorityClassName" }}
{{- range keys .Values.global }}
{{- /* A parent chart passes on its globals, whichever dependency they are for. */}}
{{- if and $.Chart.IsRoot (not (has . $known)) }}
{{- fail (printf "global.%s would have no effect. Remove it; the chart reads only %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- range $value, $labels := pick .Values "commonLabels" "podLabels" }}
{{- range list "app.kubernetes.io/name" "kvpool.io/pool" }}
{{- if hasKey $labels . }}
{{- fail (printf "%s sets %s, by which kvpool finds its pods. Remove it" $value .) }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.podDisruptionBudget }}
{{- if and (hasKey . "minAvailable") (hasKey . "maxUnavailable") }}
{{- fail "podDisruptionBudget has both minAvailable and maxUnavailable. Remove one" }}
{{- end }}
{{- end }}
