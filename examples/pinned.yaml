# Rank 2 does all the aggregation. From the top of the repository:
#   scripts/cluster up && scripts/cluster exec kubectl apply -f examples/pinned.yaml
#   scripts/dev gradkeel run examples/pinned.yaml
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: pinned
spec:
  workers:
    - cpuRanks: 2
    - cpuRanks: 1 # rank 2
  aggregation:
    placement:
      policy: pinned
      ranks: [2]
  template:
    spec:
      containers:
        - name: trainer
          image: gradkeel-example:dev
          command: [python, examples/pinned.py]
