{{- with .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-sandbox-config
  namespace: {{ $.Release.Namespace | quote }}
data:
  {{- range $name, $value := . }}
  {{ quote $name }}: {{ kindIs "slice" $value | ternary (join "," $value) $value | quote }}
  {{- end }}
{{- end }}
