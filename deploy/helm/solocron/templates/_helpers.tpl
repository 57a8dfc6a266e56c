{{- define "solocron.labels" -}}
app.kubernetes.io/name: solocron
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "solocron.metadata" -}}
metadata:
  name: {{ include "solocron.name" . }}
  labels:
    {{- include "solocron.labels" . | nindent 4 }}
{{- end }}

{{- define "solocron.name" -}}
{{ contains "solocron" .Release.Name | ternary .Release.Name (print .Release.Name "-solocron") }}
{{- end }}
