{{- if not .Values.existingSecret -}}
{{- $_ := required "set secrets.SOLOCRON_STORE, or existingSecret" .Values.secrets.SOLOCRON_STORE -}}
apiVersion: v1
kind: Secret
{{ include "solocron.metadata" . }}
stringData:
  {{- range $name, $value := .Values.secrets }}
  {{ $name }}: {{ $value | quote }}
  {{- end }}
{{- end }}
