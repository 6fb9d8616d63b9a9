image:
  # Required: where you pushed the image of conf/Dockerfile. Sandbox pods pull it too.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For the gateways. Those of sandboxes go in podTemplate.
imagePullSecrets: []

# Required: an existing Secret, whose keys become the gateways' environment. It holds DATABASE_URL,
# CLUSTER_SECRET, the AWS_* variables for S3, and the model keys.
secretName: ""
# Required: s3://bucket/prefix
snapshots: ""

replicas: 3
# Sandboxes per gateway, warm ones included.
maxAgents: 64

# By default, the release's. It must exist. Gateways can create any pod there, and so read its
# Secrets: a namespace of its own, which enforces the restricted profile, is safer.
sandboxNamespace: ""
# An agent starts only once its pod is seen to be cut off. With false, on a cluster that enforces no
# NetworkPolicy, agents reach whatever a pod can.
requireIsolation: true
# Part of a Pod, for every sandbox, as in { spec: { nodeSelector: { pool: agents } } }.
podTemplate: {}

# The gateway's configuration file, as YAML. What the chart sets wins. For example:
#   agents:
#     claude: { preset: claude, api_key: { env: ANTHROPIC_API_KEY }, warm: 2 }
config: {}

# On a cluster with IPv6 pods, "[::]".
bindAddress: 0.0.0.0

# The API server's own address, for a cluster where its Service cannot be reached.
apiServer:
  host: ""
  port: 443

# For the gateways' pods.
resources:
  requests: { cpu: 250m, memory: 256Mi, ephemeral-storage: 2Gi }
env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
