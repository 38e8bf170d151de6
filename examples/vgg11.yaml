# VGG-11 on three ranks, each with a third of Adam's state. It needs 8 GiB of memory. From the top of the repository:
#   scripts/cluster up && scripts/cluster exec kubectl apply -f examples/vgg11.yaml
#   scripts/dev gradkeel run examples/vgg11.yaml
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: vgg11
spec:
  workers:
    - cpuRanks: 3 # or gpuCount: 3
  template:
    spec:
      containers:
        - name: trainer
          image: gradkeel-example:dev
          command: [python, examples/vgg11.py]
