# DeepFM on one parameter server and two workers. The chief and the evaluator take the workers' template.
apiVersion: elastic.iml.github.io/v1alpha1
kind: ElasticJob
metadata:
  name: deepfm
spec:
  replicaSpecs:
    ps:
      replicas: 1
      template: &pod
        spec:
          containers:
            - name: main
              image: deepfm:dev  # from the Dockerfile here
              command: [python, examples/deepfm/train.py]
              args: [--train=data/train.tsv, --test=data/test.tsv, --checkpoints=data/checkpoints]
              resources:
                limits: {memory: 2Gi}
              volumeMounts:
                - {name: data, mountPath: /app/data}
          volumes:
            - name: data  # All pods must see the same files.
              persistentVolumeClaim: {claimName: deepfm}
    worker:
      replicas: 2
      template: *pod
    evaluator:
      replicas: 1
