{{/* Fixed, because clients and the controller that this one replaces use the same name. */}}
{{- define "name" }}agent-sandbox-controller{{ end }}

{{- define "metadata" -}}
name: {{ include "name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  app: {{ include "name" . }}
{{- end }}

{{- define "routerLabels" -}}
{app: sandbox-router, app.kubernetes.io/part-of: agent-sandbox-py}
{{- end }}

{{/* What the controller's and the router's pods share. Takes the name and the chart's root. */}}
{{- define "pod" -}}
serviceAccountName: {{ .name }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .root.Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .root.Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .root.Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        app: {{ .name }}
{{- end }}

{{/* The start of the router's and the gateway's pod template. Takes the same. */}}
{{- define "proxyPod" -}}
{{- $generated := .root.Files.Get "files/proxy-pod.yaml" | fromYaml -}}
metadata: {{ merge (dict "labels" (dict "app" .name)) $generated.metadata | toJson }}
spec:
  terminationGracePeriodSeconds: {{ int $generated.spec.terminationGracePeriodSeconds }}
  {{- include "pod" . | nindent 2 }}
{{- end }}

{{- define "container" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
startupProbe:
  httpGet: {path: /healthz, port: healthz}
  timeoutSeconds: 5
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: healthz}
  timeoutSeconds: 5
  periodSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: healthz}
  timeoutSeconds: 5
  periodSeconds: 2
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
