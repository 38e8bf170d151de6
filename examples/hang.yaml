# Three ranks on the GPUs that the job names. One gets stuck, and the sidecar says which, and where.
# From the top of the repository, on simulated GPUs:
#   scripts/dev --sim-gpus 4 gradkeel run examples/hang.yaml
#   scripts/cluster up --sim-gpus 4 && scripts/cluster exec kubectl apply -f examples/hang.yaml
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: hang
spec:
  workers:
    - node: node-0
      gpus: [3, 1, 2] # ranks 0, 1 and 2
  hangTimeoutSeconds: 600
  backoffLimit: 0
  sidecar:
    env:
      - name: GRADKEEL_LATE_SECONDS # warn this soon, and not after a minute
        value: "3"
  template:
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: trainer
          image: gradkeel-example:dev
          command: [python, examples/hang.py]
