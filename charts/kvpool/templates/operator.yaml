{{- include "kvpool.fillDefaults" . }}
{{- $pullSecrets := .Values.imagePullSecrets }}
{{- range .Values.global.imagePullSecrets }}
{{- $pullSecrets = append $pullSecrets (kindIs "string" . | ternary (dict "name" .) .) | uniq }}
{{- end }}
{{- $selector := dict "matchLabels" (include "kvpool.selector" . | fromYaml) }}
{{- $spread := list }}
{{- range .Values.topologySpreadConstraints }}
{{- /* With no selector, a constraint counts no pod. */}}
{{- $spread = append $spread (hasKey . "labelSelector" | ternary . (merge (dict "labelSelector" $selector) .)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvpool-operator
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kvpool.metadata" (dict "root" $) | nindent 2 }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # the webhook answers throughout an upgrade
  selector:
    matchLabels: {{- include "kvpool.selector" . | nindent 6 }}
  template:
    metadata:
      {{- include "kvpool.metadata" (dict "root" $ "labels" .Values.podLabels "annotations" .Values.podAnnotations) | nindent 6 }}
    spec:
      serviceAccountName: kvpool-operator
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints: {{ toJson $spread }}
      {{- with .Values.priorityClassName | default .Values.global.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      containers:
        - name: operator
          image: {{ include "kvpool.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - {{ printf "--image=%s" (include "kvpool.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --listen=0.0.0.0:9443
            - --admin=0.0.0.0:7470
            - --dual-stack
            - --tls-dir=/tls
            - --lease-namespace={{ .Release.Namespace }}
            {{- with .Values.watchNamespaces }}
            - --namespaces={{ join "," . }}
            {{- end }}
          env:
            - {name: POD_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}} # or kopf looks up a user name that the image lacks
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: kvpool-admin, containerPort: 7470}
          startupProbe:
            httpGet: {path: /healthz, port: kvpool-admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: kvpool-admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: kvpool-admin}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5} # until the API server has stopped calling this pod
          resources: {{ toJson .Values.resources }}
          securityContext: {{ toJson .Values.containerSecurityContext }}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: kvpool-webhook-tls}
