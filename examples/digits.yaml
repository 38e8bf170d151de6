# Three CPU ranks on two nodes train one classifier. From the top of the repository:
#   scripts/cluster up && scripts/cluster exec kubectl apply -f examples/digits.yaml
#   scripts/dev gradkeel run examples/digits.yaml
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  restartStrategy: InPlace
  workers:
    - node: node-0 # rank 0
      cpuRanks: 1
    - node: node-1 # ranks 1 and 2
      cpuRanks: 2
  template:
    spec:
      containers:
        - name: trainer
          image: gradkeel-example:dev
          # The pause keeps this small job running until Prometheus has found and scraped it.
          command: [python, examples/digits.py, --pause, "1"]
