apiVersion: apps/v1
kind: Deployment
{{ include "solocron.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      {{- include "solocron.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "solocron.labels" . | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/secrets" (toJson .Values.secrets | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeoutSeconds .Values.shutdownMarginSeconds }}
      automountServiceAccountToken: {{ not (empty .Values.serviceAccountName) }}
      {{- range $key := list "serviceAccountName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "solocron.labels" . | nindent 14 }}
      containers:
        - name: solocron
          image: {{ .Values.image | quote }}
          command: [solocron, run, "--listen=0.0.0.0:9464", --shutdown-timeout={{ int .Values.shutdownTimeoutSeconds }}s]
          # As variables, so that `kubectl exec POD -- solocron status` works too.
          env:
            - { name: SOLOCRON_CONFIG, value: /etc/solocron }
            - { name: SOLOCRON_NAMESPACE, value: {{ .Values.namespace | default (print .Release.Namespace "." .Release.Name) | quote }} }
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          envFrom:
            - secretRef: { name: {{ .Values.existingSecret | default (include "solocron.name" .) }} }
          ports:
            - { name: http, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 3
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - { name: jobs, mountPath: /etc/solocron, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - { name: jobs, configMap: { name: {{ include "solocron.name" . }} } }
        - { name: tmp, emptyDir: {} }
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
