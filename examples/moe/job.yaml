# On Kubernetes: build the Dockerfile beside this file, name the image below, and make a ReadWriteMany claim
# called `checkpoints`. On one machine, from the repository's root: flexor local examples/moe/job.yaml
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: moe
spec:
  checkpoint:
    path: checkpoints/moe
  replicaSpecs:
    worker:
      replicas: 2
      minReplicas: 1
      template:
        spec:
          containers:
            - name: main
              image: my-registry/moe:1
              command: [python, examples/moe/train.py]
              # On GPUs:
              # args: [--preset=gpu]
              # resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts:
                - {name: checkpoints, mountPath: /app/checkpoints}
          volumes:
            - name: checkpoints
              persistentVolumeClaim: {claimName: checkpoints}
