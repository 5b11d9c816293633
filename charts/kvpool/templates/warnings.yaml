{{- include "kvpool.fillDefaults" . }}
{{- /* The API server gives these warnings itself, to whoever applies an object that the operator would never see. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kvpool-spelling
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    namespaceSelector: {{ include "kvpool.namespaceSelector" . }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
  variables:
    - name: pod
      expression: "request.kind.kind == 'Pod' ? dyn(object.metadata) : dyn(object.spec).template.metadata"
    - name: labels
      expression: "has(variables.pod.labels) ? variables.pod.labels : {}"
    - name: annotations
      expression: "has(variables.pod.annotations) ? variables.pod.annotations : {}"
  validations:
    - expression: >-
        'kvpool.io/pool' in variables.labels
        || ![variables.labels, variables.annotations].exists(keys, keys.exists(key, key.matches('(?i)^kvpool[.]io/pools?$')))
      message: kvpool adds no sidecar. Write kvpool.io/pool, in lower case, among the pod's labels, not its annotations.
    - expression: >-
        'kvpool.io/pool' in variables.labels || !has(object.metadata.labels) || !('kvpool.io/pool' in object.metadata.labels)
      message: kvpool adds no sidecar. Move the label kvpool.io/pool to spec.template.metadata.labels.
    - expression: >-
        request.kind.kind == 'Pod' || variables.annotations.all(key, !key.matches('(?i)^kvpool[.]io/')
        || key.matches('^kvpool[.]io/(containers|size|role|pool|injected|no-room|no-disk)$'))
      message: kvpool adds no sidecar. Its annotations are kvpool.io/containers, kvpool.io/size and kvpool.io/role; correct or remove any other.
{{- $policies := list "kvpool-spelling" }}
{{- with .Values.watchNamespaces }}
{{- $policies = append $policies "kvpool-namespaces" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kvpool-namespaces
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [kvpool.io], apiVersions: [v1alpha1], resources: [kvpools], operations: [CREATE, UPDATE]}
  validations:
    - expression: {{ printf "request.namespace in %s" (toJson .) | quote }}
      message: kvpool's operator does not serve this namespace. Add it to the chart's watchNamespaces.
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  policyName: {{ . }}
  validationActions: [Warn]
{{- end }}
