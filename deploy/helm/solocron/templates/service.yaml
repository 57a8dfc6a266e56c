apiVersion: v1
kind: Service
{{ include "solocron.metadata" . }}
spec:
  selector:
    {{- include "solocron.labels" . | nindent 4 }}
  ports:
    - { name: http, port: 9464, targetPort: http }
