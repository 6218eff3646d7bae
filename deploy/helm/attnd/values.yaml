# Daemons. Each has a cache and a DNS name of its own.
replicas: 1

image:
  # Required: where you pushed the image of deploy/docker/Dockerfile.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# cuda asks for one gpuResource a pod. cpu asks for none, and is for trying the chart.
backend: cuda
gpuResource: nvidia.com/gpu

# The text of a Hugging Face config.json, for --model. Give it with --set-file.
modelConfig: ""
# The daemon's flags without their dashes, such as {kv-heads: 4, kv-dtype: fp8, batch-invariant: true}.
# Not those for addresses, access, lanes, the backend, the model, the drain or the cache's file, which are the chart's
# to set. layer is a list, with a string for each --layer. Add host-cache-size to the memory in resources.
flags: {}
# --drain-timeout. A pod's grace period is 10 s longer.
drainSeconds: 5
port: 50051

# With a size, each pod has a volume for --cache-file, so that its successor starts with its cache.
cacheFile:
  # Such as 160Gi. It must hold two saves, each as large as the pool and the host tier together.
  size: ""
  # The cluster's default, if empty.
  storageClassName: ""
  # For a save or a restore. The grace period and the startup probe allow this much more.
  seconds: 600

# Who is let in. Set token.secretName, tls.clientCaSecretName or both; or else allowUnauthenticated.
token:
  # A secret with the key "token".
  secretName: ""
tls:
  # A secret with tls.crt and tls.key, for *.SERVICE.NAMESPACE.svc. attnctl in the pods trusts its ca.crt.
  secretName: ""
  # A secret with ca.crt, which must have signed each client's certificate. It may be the same one.
  clientCaSecretName: ""
allowUnauthenticated: false

metrics:
  # Always served, because the probes use it.
  port: 9464
  # Adds the prometheus.io/ annotations to the pods.
  scrapeAnnotations: true
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

# OnDelete replaces a pod only when you delete it; RollingUpdate replaces all in turn.
# Without cacheFile, a new pod has an empty cache.
updateStrategy: OnDelete
disruptionBudget:
  # With 0, draining a node waits until you delete its pod.
  maxUnavailable: 1

# The GPU is added to the limits. A memory limit that is reached loses the cache, and a CPU limit delays steps.
resources:
  requests:
    cpu: 2
    memory: 4Gi

# As in a pod.
podAnnotations: {}
podLabels: {}
affinity: {}
nodeSelector: {}
priorityClassName: ""
runtimeClassName: ""
tolerations: []
topologySpreadConstraints: []
