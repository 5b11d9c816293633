{{- include "kvpool.fillDefaults" . }}
{{- /* What the schema cannot refuse with a cure. */}}
{{- $known := list "imageRegistry" "imagePullSecrets" "commonLabels" "priorityClassName" }}
{{- range keys .Values.global }}
{{- /* A parent chart passes on its globals, whichever dependency they are for. */}}
{{- if and $.Chart.IsRoot (not (has . $known)) }}
{{- fail (printf "global.%s would have no effect. Remove it; the chart reads only %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- range $value, $labels := set (pick .Values "commonLabels" "podLabels") "global.commonLabels" (.Values.global.commonLabels | default dict) }}
{{- range list "app.kubernetes.io/name" "kvpool.io/pool" }}
{{- if hasKey $labels . }}
{{- fail (printf "%s sets %s, by which kvpool finds its pods. Remove it" $value .) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.image.digest (contains "@" (toString .Values.image.tag)) }}
{{- fail "image.tag has a digest, and so has image.digest. Remove one" }}
{{- end }}
{{- with .Values.podDisruptionBudget }}
{{- if and (hasKey . "minAvailable") (hasKey . "maxUnavailable") }}
{{- fail "podDisruptionBudget has both minAvailable and maxUnavailable. Remove one" }}
{{- end }}
{{- end }}
