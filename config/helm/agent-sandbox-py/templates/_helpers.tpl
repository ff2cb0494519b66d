{{/* Fixed, because clients and the controller that this one replaces use the same name. */}}
{{- define "name" }}agent-sandbox-controller{{ end }}

{{- define "metadata" -}}
name: {{ include "name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  app: {{ include "name" . }}
{{- end }}
