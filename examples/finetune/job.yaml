# On Kubernetes: build the Dockerfile beside this file, name the image below, and make a ReadWriteMany claim called
# `data` that holds train.txt. On one machine, from the repository's root and with your text in data/train.txt:
# flexor local examples/finetune/job.yaml
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: finetune
spec:
  checkpoint:
    path: data/finetune-checkpoints
  replicaSpecs:
    worker:
      replicas: 2
      minReplicas: 1
      template:
        spec:
          containers:
            - name: main
              image: my-registry/finetune:1
              command: [python, examples/finetune/train.py]
              args: [--text=data/train.txt, --output=data/finetuned, --steps=20]
              # On GPUs:
              # resources: {limits: {nvidia.com/gpu: 1}}
              volumeMounts:
                - {name: data, mountPath: /app/data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: data}
