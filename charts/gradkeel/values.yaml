# How the cluster hands out GPUs: dra, devicePlugin, direct, or auto, which is dra where the DeviceClass
# gpu.nvidia.com exists and devicePlugin elsewhere. direct is only for nodes given over to gradkeel.
gpuAllocation: auto

operator:
  image: gradkeel-operator:dev
  imagePullPolicy: IfNotPresent
  # debug, info, warning or error
  logLevel: info
  resources:
    requests:
      cpu: 50m
      memory: 64Mi

# The containers that gradkeel adds to each pod. A job's spec.sidecar replaces these field by field.
sidecar:
  image: gradkeel-sidecar:dev
  imagePullPolicy: IfNotPresent
  # The sidecar sums the gradients, so a low CPU limit slows training.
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
