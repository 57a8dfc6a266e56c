apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "solocron.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "solocron.labels" . | nindent 6 }}
