{{- include "kvpool.fillDefaults" . }}
{{- $host := printf "kvpool-webhook.%s.svc" .Release.Namespace }}
{{- $tls := dict }}
{{- $annotations := dict }}
{{- if .Values.certManager.enabled }}
{{- $annotations = dict "cert-manager.io/inject-ca-from" (printf "%s/kvpool-webhook" .Release.Namespace) }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: kvpool-webhook
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: kvpool-webhook
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  secretName: kvpool-webhook-tls
  commonName: kvpool-webhook
  dnsNames: [{{ $host }}]
  duration: 87600h # pods that are created during a renewal can miss their sidecar, so renew rarely
  issuerRef: {name: kvpool-webhook}
{{- else }}
{{- $tls = (lookup "v1" "Secret" .Release.Namespace "kvpool-webhook-tls").data }}
{{- if not $tls }}
{{- $ca := genCA "kvpool-webhook-ca" 3650 }}
{{- $cert := genSignedCert "kvpool-webhook" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: kvpool-webhook-tls
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: kvpool-webhook
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  selector: {{- include "kvpool.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
{{- /* Webhooks run in the order of these names. Istio's must see NIXL's ports excluded, so one of ours precedes it. */}}
{{- range $name, $handler := dict "0-kvpool-mesh" "mesh" "kvpool" "inject" "kvpool-numbers" "numbers" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  {{- include "kvpool.metadata" (dict "root" $ "annotations" $annotations) | nindent 2 }}
webhooks:
  - name: {{ $handler }}.kvpool.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore # a pod without a cache is better than no pod; the pool's status names it
    timeoutSeconds: 10
    namespaceSelector: {{ include "kvpool.namespaceSelector" $ }}
    {{- if eq $handler "numbers" }}
    rules:
      - {apiGroups: [kvpool.io], apiVersions: [v1alpha1], resources: [kvpools], operations: [CREATE, UPDATE], scope: Namespaced}
    {{- else }}
    objectSelector:
      matchExpressions:
        - {key: kvpool.io/pool, operator: Exists}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    {{- end }}
    clientConfig:
      service: {name: kvpool-webhook, namespace: {{ $.Release.Namespace | quote }}, path: "/{{ $handler }}"}
      {{- with $tls }}
      caBundle: {{ get . "ca.crt" }}
      {{- end }}
{{- end }}
