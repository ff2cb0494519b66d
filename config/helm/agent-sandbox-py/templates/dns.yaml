{{- /* An upgrade with --reuse-values has no `dns`. */}}
{{- $dns := .Values.dns | default (dict "enabled" true "replicas" 2 "resources" .Values.resources) }}
{{- if $dns.enabled }}
{{- $namespace := .Release.Namespace }}
{{- $metadata := dict "name" "sandbox-dns" "namespace" $namespace "labels" (dict "app" "sandbox-dns") }}
{{- $kind := ternary "Role" "ClusterRole" .Values.namespaced }}
{{- $roleMetadata := ternary $metadata (omit $metadata "namespace") .Values.namespaced }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $roleMetadata }}
rules: {{ (.Files.Get "files/dns.yaml" | fromYaml).rules | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $roleMetadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: sandbox-dns}
subjects:
  - {kind: ServiceAccount, name: sandbox-dns, namespace: {{ quote $namespace }}}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  type: ClusterIP
  selector: {app: sandbox-dns}
  ports:
    - {name: dns, protocol: UDP, port: 53, targetPort: dns}
    - {name: dns-tcp, protocol: TCP, port: 53, targetPort: dns-tcp}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson $metadata }}
spec:
  replicas: {{ $dns.replicas }}
  selector:
    matchLabels: {app: sandbox-dns}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- include "proxyPod" (dict "name" "sandbox-dns" "root" .) | nindent 4 }}
      containers:
        - name: sandbox-dns
          {{- include "container" . | nindent 10 }}
          command: [sandbox-dns]
          args: {{ ternary (list (print "--namespace=" $namespace)) list .Values.namespaced | toJson }}
          ports:
            - {name: dns, protocol: UDP, containerPort: 5353}
            - {name: dns-tcp, protocol: TCP, containerPort: 5353}
            - {name: healthz, containerPort: 8081}
            - {name: metrics, containerPort: 9090}
          resources: {{ toJson $dns.resources }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ toJson $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sandbox-dns}
{{- end }}
