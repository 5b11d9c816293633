{{- include "kvpool.fillDefaults" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kvpool-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: kvpool-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
rules:
  - {apiGroups: [kvpool.io], resources: [kvpools], verbs: [get, list, watch]}
  - {apiGroups: [kvpool.io], resources: [kvpools/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [limitranges, resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get]} # for its Pod Security level, and the ports that Linkerd skips
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]} # for the one that spec.disk names
  - {apiGroups: [""], resources: [secrets, events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: kvpool-operator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: kvpool-operator}
subjects:
  - {kind: ServiceAccount, name: kvpool-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kvpool-election
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]} # this verb cannot be tied to a name
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [kvpool-operator], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kvpool-election
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kvpool-election}
subjects:
  - {kind: ServiceAccount, name: kvpool-operator, namespace: {{ .Release.Namespace | quote }}}
---
# Whoever may see or edit a namespace's workloads may do the same with its pools.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpool-view
  {{- include "kvpool.metadata" (dict "root" $ "labels" (dict "rbac.authorization.k8s.io/aggregate-to-view" "true")) | nindent 2 }}
rules:
  - {apiGroups: [kvpool.io], resources: [kvpools], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kvpool-edit
  {{- include "kvpool.metadata" (dict "root" $ "labels" (dict "rbac.authorization.k8s.io/aggregate-to-edit" "true")) | nindent 2 }}
rules:
  - {apiGroups: [kvpool.io], resources: [kvpools], verbs: [create, update, patch, delete, deletecollection]}
