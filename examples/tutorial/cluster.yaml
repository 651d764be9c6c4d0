# cluster.yaml: the job for Kubernetes.
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: tutorial
spec:
  checkpoint:
    path: /checkpoints/tutorial
  replicaSpecs:
    worker:
      replicas: 2
      minReplicas: 1
      template:
        spec:
          containers:
            - name: main
              image: YOUR_REGISTRY/tutorial:1
              command: [python, train_loop.py, "10000"]
              resources:
                requests: {cpu: 250m, memory: 1Gi}
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
          volumes:
            - name: checkpoints
              persistentVolumeClaim: {claimName: checkpoints}
