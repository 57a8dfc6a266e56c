# An image with solocron on its PATH, and the programs that the jobs run. See deploy/Dockerfile.
image: solocron:0.1.0
imagePullSecrets: []
replicas: 3

# What the nodes share in the store. The default is NAMESPACE.RELEASE, as Kubernetes names them.
namespace: ""

# The job list, without `store` and `namespace`. A change is reloaded without a restart.
jobs: |
  [[job]]
  name = "hello"
  schedule = "* * * * *"
  command = "echo hello"

# Variables for the nodes, kept in a Secret. SOLOCRON_STORE is required. SOLOCRON_TOKEN and
# SOLOCRON_READ_TOKEN open the dashboard. Others serve `${VAR}` in the job list.
secrets: {}
# A Secret of yours with those keys, in place of `secrets`.
existingSecret: ""

# After SIGTERM, running attempts get this long before they are cancelled.
shutdownTimeoutSeconds: 300
# The pod's grace period is longer by this much. Keep it above every job's `kill_after`.
shutdownMarginSeconds: 30

resources:
  requests: { cpu: 50m, memory: 64Mi }

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9464"
# With a name here, jobs get that account's API token.
serviceAccountName: ""
env: []
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
