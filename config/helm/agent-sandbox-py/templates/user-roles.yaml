{{- if not .Values.namespaced }}
{{ .Files.Get "files/roles.yaml" }}
{{- end }}
