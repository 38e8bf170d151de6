# Three CPU ranks on two nodes hold one part each of an AlexNet-like model. From the top of the repository:
#   scripts/cluster up && scripts/cluster exec kubectl apply -f examples/alexnet-split.yaml
#   scripts/dev gradkeel run examples/alexnet-split.yaml
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: alexnet-split
spec:
  workers:
    - node: node-0 # rank 0, the first stage
      cpuRanks: 1
    - node: node-1 # ranks 1 and 2
      cpuRanks: 2
  template:
    spec:
      containers:
        - name: trainer
          image: gradkeel-example:dev
          command: [python, examples/alexnet_split.py]
