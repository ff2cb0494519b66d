apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "metadata" . | nindent 2 }}
{{- range $suffix, $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- if and (or $.Values.extensions (ne $suffix "-extensions")) (or $.Values.dedicatedNamespaces (ne $suffix "-namespaces")) (not (and $.Values.namespaced (eq $suffix "-cluster-ranges"))) }}
{{- $local := or $.Values.namespaced (has $suffix (list "-leader-election" "-network-check")) }}
{{- $kind := ternary "Role" "ClusterRole" $local }}
{{- $name := print (include "name" $) $suffix }}
{{- range $object := list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $name }}
  {{- if $local }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels:
    app: {{ include "name" $ }}
{{- if eq $object $kind }}
rules:
  {{- toYaml $rules | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
