# A job that restarts in place, and trains with two or three pods. It needs a ReadWriteMany claim named checkpoints.
#   kubectl apply -f examples/elastic.yaml
# While it runs, let it grow to four:
#   kubectl patch tj elastic --type json -p '[{"op": "replace", "path": "/spec/workers/0/replicas", "value": 4}]'
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: elastic
spec:
  restartStrategy: InPlace
  backoffLimit: 10
  stallTimeoutSeconds: 300
  workers:
    - cpuRanks: 1
      minReplicas: 2
      replicas: 3
  template:
    spec:
      containers:
        - name: trainer
          image: gradkeel-example:dev
          # This script's batches do not depend on the number of ranks.
          command: [python, examples/resume.py, /checkpoints/elastic, --epochs, "1000"]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
