# For a parent chart's `condition: gradkeel.enabled`. If false, the chart makes nothing.
enabled: true

# Starts the names of the release's objects. If empty, the release's name, which a subchart shares with others.
fullnameOverride: ""

# How the cluster hands out GPUs: dra, devicePlugin, direct, or auto, which is dra where the DeviceClass
# gpu.nvidia.com exists and devicePlugin elsewhere. direct is only for nodes given over to gradkeel.
gpuAllocation: auto

# Under direct, the RuntimeClass of GPU pods that name none, such as nvidia or nvidia-legacy.
directRuntimeClass: ""

# Part of a TrainingJob's spec, which each new job gets where it sets nothing of its own: see docs/platform.md.
#   ttlSecondsAfterFinished: 86400
#   encryption: tls
#   template:
#     metadata:
#       labels: {kueue.x-k8s.io/queue-name: default}
#     spec:
#       containers:
#         - env: [{name: HF_HOME, value: /cache}]
jobDefaults: {}

# What `make images push REGISTRY=… TAG=…` was given. The registry goes before an image whose name has no
# slash. The tag replaces that of such an image, and of gradkeel's own two wherever they are.
registry: ""
tag: ""

# Serve this namespace alone, with no right to write anywhere else.
watchNamespace: ""

# Where jobs with hostNetwork take their ports from. Nothing else on the nodes may listen there.
hostPorts: 24000-26999

# Turn it off in all releases but one, where a cluster has several.
installCRD: true

# Lets whoever holds the role view read TrainingJobs, and edit or admin write them.
aggregateRoles: true

operator:
  image: gradkeel-operator:dev
  imagePullPolicy: IfNotPresent
  # Secrets in the release's namespace, as [{name: my-registry}].
  imagePullSecrets: []
  # One leads, and the others stand by.
  replicas: 2
  # With several replicas, a drain takes one at a time.
  disruptionBudget: true
  # debug, info, warning or error
  logLevel: info
  # json or text
  logFormat: json
  resources:
    requests:
      cpu: 50m
      memory: 64Mi
  nodeSelector:
    kubernetes.io/arch: amd64
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  # If empty, the replicas prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  # HTTPS_PROXY and NO_PROXY, for the way to the API server.
  httpsProxy: ""
  noProxy: ""
  # More variables, as in a container, such as HTTPS_PROXY from a Secret.
  env: []

# The containers that gradkeel adds to each pod. A job's spec.sidecar replaces these field by field.
sidecar:
  image: gradkeel-sidecar:dev
  imagePullPolicy: IfNotPresent
  # Added to every job's pods, so each namespace with jobs needs these Secrets. Kubernetes then no longer adds
  # those of the pod's service account.
  imagePullSecrets: []
  # json or text. In the trainer's container, as under devicePlugin, it is always text.
  logFormat: text
  # The sidecar sums the gradients, so a low CPU limit slows training. A Checkpointer's snapshots are charged to
  # the sidecar's memory, so request that for a job that has one: see docs/checkpoints.md#memory.
  resources:
    requests:
      cpu: 100m
      memory: 64Mi
  securityContext:
    runAsNonRoot: true
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault

monitoring:
  # true, false, or auto, which is true where the Prometheus Operator's CRD exists.
  podMonitors: auto
  alerts: auto
  # Names of alerts to leave out.
  disabledAlerts: []
  # The labels by which your Prometheus selects those objects: for kube-prometheus-stack, release: ITS-NAME.
  labels: {}
  interval: 15s
  # prometheus.io/* annotations on all pods, for a Prometheus without the Operator.
  scrapeAnnotations: false

# ConfigMaps for Grafana's sidecar.
dashboards:
  enabled: true
  # If empty, the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# Admits to a job's pods only that job's other pods, and to the metrics ports only the operator and metricsFrom.
networkPolicy:
  enabled: false
  metricsFrom:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus
