kind: ConfigMap
---
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata: {name: a.b, labels: {kueue.x-k8s.io/queue-name: q}}
spec:
  workers:
    - &first {node: n, gpus: [0, 1]}
    - {<<: *first, node: m}
    - {gpuCount: 1, replicas: 2, resources: {limits: {memory: 1Gi}}}
  aggregation:
    intercept: yes
    placement: {policy: pinned, ranks: [0], exclude: [1], reserved: {"0": 400Mi}}
  sidecar: {env: [{name: A, value: "1"}]}
  masterPort: 0x4000
  backoffLimit: 1
  fatalExitCodes: [2]
  hangTimeoutSeconds: 1e3
  template:
    spec:
      hostNetwork: true
      volumes: [{name: v, emptyDir: {}}]
      containers:
        - name: t
          image: i
          volumeMounts: [{name: v, mountPath: /dev/shm}]
          command:
            - |
              sh
