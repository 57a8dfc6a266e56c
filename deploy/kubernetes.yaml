# The Helm chart's defaults as plain manifests. Set the image, the store, the namespace and the jobs.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: solocron
  labels:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: solocron
      app.kubernetes.io/instance: "solocron"
---
apiVersion: v1
kind: Secret
metadata:
  name: solocron
  labels:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
stringData:
  SOLOCRON_STORE: "redis://redis:6379"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: solocron
  labels:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
data:
  jobs.toml: |
    [[job]]
    name = "hello"
    schedule = "* * * * *"
    command = "echo hello"
---
apiVersion: v1
kind: Service
metadata:
  name: solocron
  labels:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
spec:
  selector:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
  ports:
    - { name: http, port: 9464, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: solocron
  labels:
    app.kubernetes.io/name: solocron
    app.kubernetes.io/instance: "solocron"
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      app.kubernetes.io/name: solocron
      app.kubernetes.io/instance: "solocron"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: solocron
        app.kubernetes.io/instance: "solocron"
      annotations:
        prometheus.io/port: "9464"
        prometheus.io/scrape: "true"
    spec:
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: solocron
              app.kubernetes.io/instance: "solocron"
      containers:
        - name: solocron
          image: "solocron:0.1.0"
          command: [solocron, run, "--listen=0.0.0.0:9464", --shutdown-timeout=300s]
          # As variables, so that `kubectl exec POD -- solocron status` works too.
          env:
            - { name: SOLOCRON_CONFIG, value: /etc/solocron }
            - { name: SOLOCRON_NAMESPACE, value: "my-app" }
          envFrom:
            - secretRef: { name: solocron }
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
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: jobs, mountPath: /etc/solocron, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: jobs, configMap: { name: solocron } }
        - { name: tmp, emptyDir: {} }
