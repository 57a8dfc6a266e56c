apiVersion: v1
kind: ConfigMap
{{ include "solocron.metadata" . }}
data:
  {{- dict "jobs.toml" .Values.jobs | toYaml | nindent 2 }}
