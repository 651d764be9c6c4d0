# job.yaml: a job for `flexor local`.
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: tutorial
spec:
  checkpoint:
    path: checkpoints/job
  replicaSpecs:
    worker:
      replicas: 2
      minReplicas: 1
      template:
        spec:
          containers:
            - name: main
              image: tutorial
              command: [python, train.py, "1000"]
