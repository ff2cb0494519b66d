apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app: {{ include "name" . }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app: {{ include "name" . }}
      {{- with .Values.config }}
      annotations:
        checksum/config: {{ toJson . | sha256sum | quote }}
      {{- end }}
    spec:
      {{- include "pod" (dict "name" (include "name" .) "root" .) | nindent 6 }}
      terminationGracePeriodSeconds: 40
      containers:
        - name: {{ include "name" . }}
          {{- include "container" . | nindent 10 }}
          args:
            - --leader-elect=true
            {{- if .Values.extensions }}
            - --extensions
            {{- end }}
            {{- if .Values.namespaced }}
            - --namespace={{ .Release.Namespace }}
            {{- end }}
            {{- if and (or (.Values.router).enabled (.Values.egress).enabled) (ne .Release.Namespace "agent-sandbox-system") }}
            - --router-namespace={{ .Release.Namespace }}
            {{- end }}
            {{- with .Values.runtimeImage }}
            - {{ print "--runtime-image=" . | quote }}
            {{- end }}
            {{- $image := print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) }}
            {{- if ne $image (print "localhost/agent-sandbox-py:" .Chart.AppVersion) }}
            - {{ print "--archiver-image=" $image | quote }}
            {{- end }}
            {{- if .Values.dedicatedNamespaces }}
            - --dedicated-namespaces
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: healthz, containerPort: 8081}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/sandbox-config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: agent-sandbox-config, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  selector:
    app: {{ include "name" . }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: {{ include "name" . }}
