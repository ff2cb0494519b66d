{{- if (.Values.egress).enabled }}
{{- $egress := .Values.egress }}
{{- $generated := .Files.Get "files/egress.yaml" | fromYaml }}
{{- $namespace := .Release.Namespace }}
{{- $metadata := printf "{name: sandbox-egress, namespace: %q, labels: {app: sandbox-egress}}" $namespace }}
{{- $wide := ternary "Role" "ClusterRole" .Values.namespaced }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
{{- range $role := list
  (list "sandbox-egress" "" $wide "watching")
  (list "sandbox-egress" "-secrets" $wide "secrets")
  (list "sandbox-egress" "-home" "Role" "home")
  (list "sandbox-egress" (print "-guard-" $namespace) "ClusterRole" "guard")
  (list (include "name" .) "-credentials" $wide "delegate") }}
{{- $account := index $role 0 }}
{{- $name := print $account (index $role 1) }}
{{- $kind := index $role 2 }}
{{- $roleMetadata := dict "name" $name "labels" (dict "app" $account) }}
{{- if eq $kind "Role" }}{{ $_ := set $roleMetadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $roleMetadata }}
{{- $part := index $role 3 }}
{{- $rules := get $generated.rules $part }}
{{- if and (eq $part "delegate") (not $.Values.namespaced) }}{{ $rules = concat $rules $generated.rules.binding }}{{ end }}
rules: {{ toJson $rules }}
{{- /* Cluster-wide, the controller binds the Secrets' role in each namespace that needs it. */}}
{{- if or (ne $part "secrets") $.Values.namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $roleMetadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $namespace }}}
{{- end }}
{{- end }}
{{- if $egress.guard }}
{{- range $generated.guard }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata: {{ $metadata }}
spec:
  type: ClusterIP
  selector: {app: sandbox-egress}
  ports:
    - {name: proxy, port: 3128, targetPort: proxy}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: {{ $egress.replicas }}
  selector:
    matchLabels: {app: sandbox-egress}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- include "proxyPod" (dict "name" "sandbox-egress" "root" .) | nindent 4 }}
      containers:
        - name: sandbox-egress
          {{- include "container" . | nindent 10 }}
          command: [sandbox-egress]
          args: {{ concat (ternary (list (print "--namespace=" $namespace)) list .Values.namespaced) $egress.extraArgs | default list | toJson }}
          ports:
            - {name: proxy, containerPort: 3128}
            - {name: healthz, containerPort: 8081}
            - {name: metrics, containerPort: 9090}
          resources: {{ toJson $egress.resources }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sandbox-egress}
{{- end }}
