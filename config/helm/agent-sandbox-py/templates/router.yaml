{{- if (.Values.router).enabled }}
{{- $router := .Values.router }}
{{- $generated := .Files.Get "files/router.yaml" | fromYaml }}
{{- if not (hasKey $generated.authFlags $router.auth) }}
{{- fail (print "router.auth must be one of: " (keys $generated.authFlags | sortAlpha | join ", ")) }}
{{- end }}
{{- /* Only --reuse-values gives values with no `dns`, and with them an earlier chart's default. */}}
{{- if and (eq $router.auth "allow-all") (not .Values.dns) }}
{{- fail "--reuse-values would keep router.auth=allow-all, which lets any pod into every sandbox. Use --reset-then-reuse-values" }}
{{- end }}
{{- $namespace := quote .Release.Namespace }}
{{- $labels := include "routerLabels" . }}
{{- $metadata := printf "{name: sandbox-router, namespace: %s, labels: %s}" $namespace $labels }}
{{- $kind := ternary "Role" "ClusterRole" .Values.namespaced }}
{{- $roleMetadata := ternary $metadata (printf "{name: sandbox-router, labels: %s}" $labels) .Values.namespaced }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ $roleMetadata }}
rules: {{ toJson $generated.rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ $roleMetadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: sandbox-router}
subjects:
  - {kind: ServiceAccount, name: sandbox-router, namespace: {{ $namespace }}}
{{- if or (eq $router.auth "tokenreview") (and (eq $router.auth "port-forward-or-token") (not .Values.namespaced)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandbox-router-reviews-{{ .Release.Namespace }}
  labels: {{ $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  - {kind: ServiceAccount, name: sandbox-router, namespace: {{ $namespace }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{ $metadata }}
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels: {app: sandbox-router}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    {{- include "proxyPod" (dict "name" "sandbox-router" "root" .) | nindent 4 }}
      containers:
        - name: sandbox-router
          {{- include "container" . | nindent 10 }}
          command: [sandbox-router]
          args:
            - --proxy-timeout=1h
            {{- if .Values.namespaced }}
            - --namespace={{ .Release.Namespace }}
            {{- end }}
            {{- range concat (get $generated.authFlags $router.auth) $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $router.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: proxy, containerPort: 8080}
            - {name: healthz, containerPort: 8081}
            - {name: metrics, containerPort: 9090}
          resources: {{ toJson $router.resources }}
          volumeMounts:
            - {name: secret, mountPath: /etc/sandbox-router, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: sandbox-router, optional: true}
---
apiVersion: v1
kind: Service
metadata: {name: sandbox-router-svc, namespace: {{ $namespace }}, labels: {{ $labels }}}
spec:
  type: ClusterIP
  selector: {app: sandbox-router}
  ports:
    - {name: proxy, port: 8080, targetPort: proxy}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: sandbox-router}
{{- end }}
