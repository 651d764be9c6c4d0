# Generated from crates/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticjobs.elastic.iml.github.io
spec:
  group: elastic.iml.github.io
  names:
    kind: ElasticJob
    plural: elasticjobs
    shortNames:
    - ej
    singular: elasticjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.worldSize
      name: Workers
      type: integer
    - jsonPath: .status.round
      name: Round
      type: integer
    - jsonPath: .status.step
      name: Step
      type: integer
    - jsonPath: .status.goodput
      name: Goodput
      type: number
    - jsonPath: .status.restarts
      name: Restarts
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A distributed training job that goes on training when its pods fail, leave or
          join.
        properties:
          spec:
            description: >-
              What to train, and how to treat faults and resizes. A value given here
              overrides the launcher's flag.
            properties:
              accelerators:
                description: Accelerators to add to those that Flexor knows, or to override them.
                items:
                  description: A kind of accelerator.
                  properties:
                    backend:
                      description: PyTorch's backend for its collectives, such as nccl.
                      maxLength: 63
                      pattern: ^[a-z][a-z0-9_]*$
                      type: string
                    device:
                      description: PyTorch's name for the device, such as cuda.
                      maxLength: 63
                      pattern: ^[a-z][a-z0-9_]*$
                      type: string
                    module:
                      description: >-
                        The Python module that adds the device to PyTorch, such as torch_npu, if it
                        needs one.
                      maxLength: 253
                      nullable: true
                      pattern: ^[A-Za-z_][A-Za-z0-9_.]*$
                      type: string
                    resource:
                      description: >-
                        The resource that a container asks for, such as nvidia.com/gpu. What comes
                        before the slash is its vendor.
                      maxLength: 317
                      pattern: ^[a-z0-9.-]+/[A-Za-z0-9._-]+$
                      type: string
                    visibleDevices:
                      description: >-
                        The variable that lists the devices that a process may see, such as
                        CUDA_VISIBLE_DEVICES.
                      maxLength: 63
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                  required:
                  - backend
                  - device
                  - resource
                  - visibleDevices
                  type: object
                maxItems: 16
                nullable: true
                type: array
              activeDeadlineSeconds:
                description: >-
                  Fails the job this many seconds after `status.startTime`. Resuming a suspended
                  job restarts the clock.
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
              brainService:
                description: "Accepted from DLRover's manifests. It has no effect: the brain is a part of the operator."
                nullable: true
                type: string
              checkpoint:
                description: Where the job's checkpoints go.
                nullable: true
                properties:
                  keep:
                    description: "How many checkpoints storage keeps. Default: 3."
                    maximum: 10000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  path:
                    description: |-
                      A folder that every pod mounts, or s3://bucket/prefix. It is the default path of flexor.Checkpointer
                      and flexor.Loop, and other scripts can read it from FLEXOR_CHECKPOINT_PATH. A job whose folder is on no
                      volume, or on one that is deleted with its pod, is refused.
                    maxLength: 4096
                    minLength: 1
                    type: string
                  persistEvery:
                    description: "How often the latest snapshot is written to storage, besides when the script asks. Default: 5m."
                    maxLength: 24
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: write a length of time with its unit, such as 500ms, 5s or 10m
                      rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
                    - message: set it to 1s or more
                      rule: "!self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$') || duration(self) >= duration('1s')"
                  resumeFrom:
                    description: |-
                      Goes back to the checkpoint of this step, once: later restarts resume from what the job has saved
                      since. Like any change to `checkpoint`, setting it on a running job replaces the pods.
                    minimum: 0.0
                    nullable: true
                    type: integer
                required:
                - path
                type: object
              distributionStrategy:
                description: "How the workers share the model. Default: `ParameterServerStrategy` with a pool `ps`, else `AllreduceStrategy`."
                enum:
                - AllreduceStrategy
                - ParameterServerStrategy
                - null
                nullable: true
                type: string
              enableDynamicSharding:
                description: "Accepted from DLRover's manifests. It has no effect: every job has a queue for flexor.Shards."
                nullable: true
                type: boolean
              enableElasticScheduling:
                description: "Accepted from DLRover's manifests. It has no effect: every job is elastic, within its bounds."
                nullable: true
                type: boolean
              envs:
                additionalProperties:
                  description: EnvVar represents an environment variable present in a Container.
                  properties:
                    name:
                      description: >-
                        Name of the environment variable. May consist of any printable ASCII characters
                        except '='.
                      type: string
                    value:
                      description: "Variable references $(VAR_NAME) are expanded using the previously defined environment variables in the container and any service environment variables. If a variable cannot be resolved, the reference in the input string will be unchanged. Double $$ are reduced to a single $, which allows for escaping the $(VAR_NAME) syntax: i.e. \"$$(VAR_NAME)\" will produce the string literal \"$(VAR_NAME)\". Escaped references will never be expanded, regardless of whether the variable exists or not. Defaults to \"\"."
                      type: string
                    valueFrom:
                      description: >-
                        Source for the environment variable's value. Cannot be used if value is not
                        empty.
                      properties:
                        configMapKeyRef:
                          description: Selects a key of a ConfigMap.
                          properties:
                            key:
                              description: >-
                                The key to select from the ConfigMap's Data field. Keys in the BinaryData field
                                are not currently propagated to container env vars.
                              type: string
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the ConfigMap or its key must be defined
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                        fieldRef:
                          description: "Selects a field of the pod: supports metadata.name, metadata.namespace, `metadata.labels['<KEY>']`, `metadata.annotations['<KEY>']`, spec.nodeName, spec.serviceAccountName, status.hostIP, status.podIP, status.podIPs."
                          properties:
                            apiVersion:
                              description: Version of the schema the FieldPath is written in terms of, defaults to "v1".
                              type: string
                            fieldPath:
                              description: Path of the field to select in the specified API version.
                              type: string
                          required:
                          - fieldPath
                          type: object
                        fileKeyRef:
                          description: >-
                            FileKeyRef selects a key of the env file. Requires the EnvFiles feature gate to
                            be enabled.
                          properties:
                            key:
                              description: >-
                                The key within the env file. An invalid key will prevent the pod from starting.
                                The keys defined within a source may consist of any printable ASCII characters
                                except '='. During Alpha stage of the EnvFiles feature gate, the key size is
                                limited to 128 characters.
                              type: string
                            optional:
                              description: |-
                                Specify whether the file or its key must be defined. If the file or key does not exist, then the env var is not published. If optional is set to true and the specified key does not exist, the environment variable will not be set in the Pod's containers.

                                If optional is set to false and the specified key does not exist, an error will be returned during Pod creation.
                              type: boolean
                            path:
                              description: >-
                                The path within the volume from which to select the file. Must be relative and
                                may not contain the '..' path or start with '..'.
                              type: string
                            volumeName:
                              description: The name of the volume mount containing the env file.
                              type: string
                          required:
                          - key
                          - path
                          - volumeName
                          type: object
                        resourceFieldRef:
                          description: "Selects a resource of the container: only resources limits and requests (limits.cpu, limits.memory, limits.ephemeral-storage, requests.cpu, requests.memory and requests.ephemeral-storage) are currently supported."
                          properties:
                            containerName:
                              description: "Container name: required for volumes, optional for env vars"
                              type: string
                            divisor:
                              description: Specifies the output format of the exposed resources, defaults to "1"
                              nullable: true
                              x-kubernetes-int-or-string: true
                            resource:
                              description: "Required: resource to select"
                              type: string
                          required:
                          - resource
                          type: object
                        secretKeyRef:
                          description: Selects a key of a secret in the pod's namespace
                          properties:
                            key:
                              description: The key of the secret to select from.  Must be a valid secret key.
                              type: string
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the Secret or its key must be defined
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                      type: object
                  required:
                  - name
                  type: object
                description: >-
                  Variables for the main container of every pool, unless its template sets them.
                  The map's keys are ignored.
                nullable: true
                type: object
              excludeStraggler:
                description: |-
                  Whether a straggler, a pod that is slow in the health check or in training, is replaced and not only reported.
                  Default: the launcher's --exclude-straggler, else false.
                nullable: true
                type: boolean
              failureRules:
                description: >-
                  Your own rules for failures, which override Flexor's diagnosis. The first rule
                  that matches applies.
                items:
                  description: >-
                    What to do about some failures of a worker or of a pod's command. If it has
                    both conditions, both must match.
                  properties:
                    action:
                      description: |-
                        `Restart` counts against `maxRestarts`, as a failure with no rule does. `Retry` restarts the workers and
                        does not count. Nor does `ReplacePod`, or `AvoidNode`, which also keeps the job's new pods off that node for
                        a while. `FailJob` ends the job.
                      enum:
                      - Restart
                      - Retry
                      - ReplacePod
                      - AvoidNode
                      - FailJob
                      type: string
                    exitCodes:
                      description: >-
                        Matches these exit codes. For a process that a signal killed, the code is 128
                        plus the signal's number.
                      items:
                        maximum: 255.0
                        minimum: 1.0
                        type: integer
                      maxItems: 255
                      minItems: 1
                      nullable: true
                      type: array
                    logPattern:
                      description: >-
                        Matches if this regular expression is found in the traceback, or in the last 4
                        KiB of standard error.
                      maxLength: 256
                      minLength: 1
                      nullable: true
                      type: string
                      x-kubernetes-validations:
                      - message: write a regular expression, with a backslash before a literal bracket
                        rule: "''.matches(self) == ''.matches(self)"
                  required:
                  - action
                  type: object
                  x-kubernetes-validations:
                  - message: "say which failures the rule is for: set exitCodes, logPattern or both"
                    rule: has(self.exitCodes) || has(self.logPattern)
                maxItems: 16
                nullable: true
                type: array
              faultGrace:
                description: |-
                  How long workers have between SIGTERM and SIGKILL after a fault. A planned stop gives them the
                  pod's whole `terminationGracePeriodSeconds`. Default: 500ms.
                maxLength: 24
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write a length of time with its unit, such as 500ms, 5s or 10m
                  rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
              hangTimeout:
                description: |-
                  Restarts the workers once none has taken a step, moved on in its code, computed or saved for this long. A
                  stopped process and mismatched collectives are detected sooner. 0s waits forever. Default: 30m.
                maxLength: 24
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write a length of time with its unit, such as 500ms, 5s or 10m
                  rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
              heartbeatTimeout:
                description: "A pod is lost once it has been silent for this long, and no step has ended in that time. Default: 5s."
                maxLength: 24
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write a length of time with its unit, such as 500ms, 5s or 10m
                  rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
                - message: set it to 1s or more, or a busy pod will be taken for lost
                  rule: "!self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$') || duration(self) >= duration('1s')"
              maxRepeats:
                description: |-
                  How often in a row the same error at the same step may restart the job. One more fails it,
                  however many restarts are left. Default: 2.
                maximum: 1000000.0
                minimum: 1.0
                nullable: true
                type: integer
              maxRestarts:
                description: |-
                  How often the script's own failures may restart the job. One more fails it. Resizes,
                  evictions, hardware faults and lost nodes do not count. The count is reset after ten minutes of
                  training that include a save. Default: the launcher's --max-restarts, else 3.
                maximum: 1000000.0
                minimum: 0.0
                nullable: true
                type: integer
              networkCheck:
                description: |-
                  Whether pods run a health check of their devices and the network, in pairs, before they train. A pod that
                  fails it is replaced, and its node is avoided. Default: the launcher's --network-check, else false.
                nullable: true
                type: boolean
              optimizeMode:
                description: |-
                  What the brain does for a job with `maxReplicas`. `cluster` sizes it by its own measurements and those of
                  earlier runs, and `single-job` by its own alone. `advise` only says in status what it would do. Anything
                  else, such as `manual`, turns it off. Default: cluster.
                nullable: true
                type: string
              priority:
                description: |-
                  When jobs compete for resources, those with a higher priority start first and grow first. No job is pushed
                  below its minimum. Default: 0.
                format: int32
                nullable: true
                type: integer
              queue:
                description: "Lets Volcano or Kueue gang-schedule the job's minimum of pods. Default: Flexor resolves scheduling deadlocks."
                nullable: true
                properties:
                  name:
                    description: The name of Volcano's Queue, or of Kueue's LocalQueue.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  scheduler:
                    description: The scheduler that owns the queue.
                    enum:
                    - Volcano
                    - Kueue
                    type: string
                required:
                - name
                - scheduler
                type: object
              replicaSpecs:
                additionalProperties:
                  description: A set of identical pods, and the workers in them.
                  properties:
                    BatchScheduler:
                      description: "DLRover's: `volcano` puts the job in Volcano's queue `default`, unless `spec.queue` names one."
                      maxLength: 16
                      nullable: true
                      pattern: ^(default|volcano)?$
                      type: string
                    autoScale:
                      description: "`false` stops the brain from sizing this pool, so that `maxReplicas` is only a bound. Default: true."
                      nullable: true
                      type: boolean
                    deviceType:
                      description: "What workers and the hostfile call this pool's hardware, such as A800. Default: the pool's name."
                      maxLength: 63
                      nullable: true
                      pattern: ^[A-Za-z0-9._-]+$
                      type: string
                    launch:
                      description: |-
                        What the main container's command is. A `worker` is run once for each rank. A `launcher` is
                        anything that ends up calling torchrun, python -m torch.distributed.run, dlrover-run or flexor run.
                        Default: `auto`, which takes a direct Python command for a worker and the rest for a launcher.
                      enum:
                      - auto
                      - worker
                      - launcher
                      - null
                      nullable: true
                      type: string
                    maxReplicas:
                      description: |-
                        The most pods that the pool may have. In a job of one pool it lets the brain choose the size, from
                        `minReplicas` (else `replicas`) up to this, and so it does for the workers of a parameter-server job.
                        A size that you set later holds until you edit either bound.
                      maximum: 100000.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    minReplicas:
                      description: |-
                        The fewest pods that training goes on with. Scaling below it is refused.
                        Default: the lesser of `replicas` and the minimum of the launcher's --nnodes. In a parameter-server job it is
                        the fewest that a round starts with, and the default for workers is 1.
                      maximum: 100000.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    priority:
                      description: |-
                        DLRover's: the PriorityClass `high` or `low`, which must exist, or the share of the pods that get
                        `high`, such as "0.5". A `priorityClassName` in the template wins.
                      maxLength: 16
                      nullable: true
                      pattern: ^(high|low|1([.]0+)?|0?[.][0-9]+)?$
                      type: string
                    processesPerPod:
                      description: |-
                        How many workers each pod runs.
                        Default: the launcher's --nproc-per-node, else one for each accelerator, else 1.
                      maximum: 1024.0
                      minimum: 1.0
                      nullable: true
                      type: integer
                    replicas:
                      description: |-
                        How many pods to run. This is what `kubectl scale` sets. If a new job has none or 0, it starts at
                        `minReplicas` or 1, and the brain may grow it up to `maxReplicas`, or else to its `resourceLimits`.
                      maximum: 100000.0
                      minimum: 0.0
                      type: integer
                      x-kubernetes-validations:
                      - message: set it to 1 or more; to stop all pods, set spec.suspend
                        rule: self >= 1 || oldSelf == 0
                    restartCount:
                      description: "Accepted from DLRover's manifests. It has no effect: see `maxRestarts`."
                      format: int64
                      nullable: true
                      type: integer
                    restartPolicy:
                      description: "Accepted from DLRover's manifests. It has no effect: see `failureRules`."
                      nullable: true
                      type: string
                    restartTimeout:
                      description: "Accepted from DLRover's manifests. It has no effect: see `hangTimeout`."
                      format: int64
                      nullable: true
                      type: integer
                    spares:
                      description: "How many extra pods wait, warm, to replace one that is lost. Default: 0."
                      maximum: 1000.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    template:
                      description: |-
                        The pods, as in `kubectl explain pod`. The container that trains is the only one, or the one
                        named `main`, and it needs a `command`. An edit replaces running pods, as one planned resize.
                        The chief and the evaluators of a parameter-server job use the workers' template by default.
                      properties:
                        metadata:
                          properties:
                            annotations:
                              additionalProperties:
                                type: string
                              type: object
                            creationTimestamp:
                              format: date-time
                              type: string
                            deletionGracePeriodSeconds:
                              format: int64
                              type: integer
                            deletionTimestamp:
                              format: date-time
                              type: string
                            finalizers:
                              items:
                                type: string
                              type: array
                            generateName:
                              type: string
                            generation:
                              format: int64
                              type: integer
                            labels:
                              additionalProperties:
                                type: string
                              type: object
                            managedFields:
                              items:
                                properties:
                                  apiVersion:
                                    type: string
                                  fieldsType:
                                    type: string
                                  fieldsV1:
                                    type: object
                                  manager:
                                    type: string
                                  operation:
                                    type: string
                                  subresource:
                                    type: string
                                  time:
                                    format: date-time
                                    type: string
                                type: object
                              type: array
                            name:
                              type: string
                            namespace:
                              type: string
                            ownerReferences:
                              items:
                                properties:
                                  apiVersion:
                                    type: string
                                  blockOwnerDeletion:
                                    type: boolean
                                  controller:
                                    type: boolean
                                  kind:
                                    type: string
                                  name:
                                    type: string
                                  uid:
                                    type: string
                                required:
                                - apiVersion
                                - kind
                                - name
                                - uid
                                type: object
                              type: array
                            resourceVersion:
                              type: string
                            selfLink:
                              type: string
                            uid:
                              type: string
                          type: object
                        spec:
                          properties:
                            activeDeadlineSeconds:
                              format: int64
                              type: integer
                            affinity:
                              properties:
                                nodeAffinity:
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      items:
                                        properties:
                                          preference:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchFields:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                            type: object
                                          weight:
                                            format: int32
                                            type: integer
                                        required:
                                        - preference
                                        - weight
                                        type: object
                                      type: array
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      properties:
                                        nodeSelectorTerms:
                                          items:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchFields:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                            type: object
                                          type: array
                                      required:
                                      - nodeSelectorTerms
                                      type: object
                                  type: object
                                podAffinity:
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      items:
                                        properties:
                                          podAffinityTerm:
                                            properties:
                                              labelSelector:
                                                properties:
                                                  matchExpressions:
                                                    items:
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          items:
                                                            type: string
                                                          type: array
                                                      required:
                                                      - key
                                                      - operator
                                                      type: object
                                                    type: array
                                                  matchLabels:
                                                    additionalProperties:
                                                      type: string
                                                    type: object
                                                type: object
                                              matchLabelKeys:
                                                items:
                                                  type: string
                                                type: array
                                              mismatchLabelKeys:
                                                items:
                                                  type: string
                                                type: array
                                              namespaceSelector:
                                                properties:
                                                  matchExpressions:
                                                    items:
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          items:
                                                            type: string
                                                          type: array
                                                      required:
                                                      - key
                                                      - operator
                                                      type: object
                                                    type: array
                                                  matchLabels:
                                                    additionalProperties:
                                                      type: string
                                                    type: object
                                                type: object
                                              namespaces:
                                                items:
                                                  type: string
                                                type: array
                                              topologyKey:
                                                type: string
                                            required:
                                            - topologyKey
                                            type: object
                                          weight:
                                            format: int32
                                            type: integer
                                        required:
                                        - podAffinityTerm
                                        - weight
                                        type: object
                                      type: array
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      items:
                                        properties:
                                          labelSelector:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchLabels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                            type: object
                                          matchLabelKeys:
                                            items:
                                              type: string
                                            type: array
                                          mismatchLabelKeys:
                                            items:
                                              type: string
                                            type: array
                                          namespaceSelector:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchLabels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                            type: object
                                          namespaces:
                                            items:
                                              type: string
                                            type: array
                                          topologyKey:
                                            type: string
                                        required:
                                        - topologyKey
                                        type: object
                                      type: array
                                  type: object
                                podAntiAffinity:
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      items:
                                        properties:
                                          podAffinityTerm:
                                            properties:
                                              labelSelector:
                                                properties:
                                                  matchExpressions:
                                                    items:
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          items:
                                                            type: string
                                                          type: array
                                                      required:
                                                      - key
                                                      - operator
                                                      type: object
                                                    type: array
                                                  matchLabels:
                                                    additionalProperties:
                                                      type: string
                                                    type: object
                                                type: object
                                              matchLabelKeys:
                                                items:
                                                  type: string
                                                type: array
                                              mismatchLabelKeys:
                                                items:
                                                  type: string
                                                type: array
                                              namespaceSelector:
                                                properties:
                                                  matchExpressions:
                                                    items:
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          items:
                                                            type: string
                                                          type: array
                                                      required:
                                                      - key
                                                      - operator
                                                      type: object
                                                    type: array
                                                  matchLabels:
                                                    additionalProperties:
                                                      type: string
                                                    type: object
                                                type: object
                                              namespaces:
                                                items:
                                                  type: string
                                                type: array
                                              topologyKey:
                                                type: string
                                            required:
                                            - topologyKey
                                            type: object
                                          weight:
                                            format: int32
                                            type: integer
                                        required:
                                        - podAffinityTerm
                                        - weight
                                        type: object
                                      type: array
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      items:
                                        properties:
                                          labelSelector:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchLabels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                            type: object
                                          matchLabelKeys:
                                            items:
                                              type: string
                                            type: array
                                          mismatchLabelKeys:
                                            items:
                                              type: string
                                            type: array
                                          namespaceSelector:
                                            properties:
                                              matchExpressions:
                                                items:
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      items:
                                                        type: string
                                                      type: array
                                                  required:
                                                  - key
                                                  - operator
                                                  type: object
                                                type: array
                                              matchLabels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                            type: object
                                          namespaces:
                                            items:
                                              type: string
                                            type: array
                                          topologyKey:
                                            type: string
                                        required:
                                        - topologyKey
                                        type: object
                                      type: array
                                  type: object
                              type: object
                            automountServiceAccountToken:
                              type: boolean
                            containers:
                              items:
                                properties:
                                  args:
                                    items:
                                      type: string
                                    type: array
                                  command:
                                    items:
                                      type: string
                                    type: array
                                  env:
                                    items:
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          properties:
                                            configMapKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                            fieldRef:
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                              required:
                                              - fieldPath
                                              type: object
                                            fileKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                              required:
                                              - key
                                              - path
                                              - volumeName
                                              type: object
                                            resourceFieldRef:
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                resource:
                                                  type: string
                                              required:
                                              - resource
                                              type: object
                                            secretKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                          type: object
                                      required:
                                      - name
                                      type: object
                                    type: array
                                  envFrom:
                                    items:
                                      properties:
                                        configMapRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                        prefix:
                                          type: string
                                        secretRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                      type: object
                                    type: array
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    properties:
                                      postStart:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      preStop:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      stopSignal:
                                        type: string
                                    type: object
                                  livenessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  name:
                                    type: string
                                  ports:
                                    items:
                                      properties:
                                        containerPort:
                                          format: int32
                                          type: integer
                                        hostIP:
                                          type: string
                                        hostPort:
                                          format: int32
                                          type: integer
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                      required:
                                      - containerPort
                                      type: object
                                    type: array
                                  readinessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  resizePolicy:
                                    items:
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                      required:
                                      - resourceName
                                      - restartPolicy
                                      type: object
                                    type: array
                                  resources:
                                    properties:
                                      claims:
                                        items:
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                          required:
                                          - name
                                          type: object
                                        type: array
                                      limits:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                      requests:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                    type: object
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    items:
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              items:
                                                format: int32
                                                type: integer
                                              type: array
                                          required:
                                          - operator
                                          type: object
                                      required:
                                      - action
                                      type: object
                                    type: array
                                  securityContext:
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      capabilities:
                                        properties:
                                          add:
                                            items:
                                              type: string
                                            type: array
                                          drop:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        format: int64
                                        type: integer
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        format: int64
                                        type: integer
                                      seLinuxOptions:
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                        type: object
                                      seccompProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      windowsOptions:
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                        type: object
                                    type: object
                                  startupProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    items:
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                      required:
                                      - devicePath
                                      - name
                                      type: object
                                    type: array
                                  volumeMounts:
                                    items:
                                      properties:
                                        bindMountOptions:
                                          items:
                                            type: string
                                          type: array
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                      required:
                                      - mountPath
                                      - name
                                      type: object
                                    type: array
                                  workingDir:
                                    type: string
                                required:
                                - name
                                type: object
                              maxItems: 32
                              minItems: 1
                              type: array
                            dnsConfig:
                              properties:
                                nameservers:
                                  items:
                                    type: string
                                  type: array
                                options:
                                  items:
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                    type: object
                                  type: array
                                searches:
                                  items:
                                    type: string
                                  type: array
                              type: object
                            dnsPolicy:
                              type: string
                            enableServiceLinks:
                              type: boolean
                            ephemeralContainers:
                              items:
                                properties:
                                  args:
                                    items:
                                      type: string
                                    type: array
                                  command:
                                    items:
                                      type: string
                                    type: array
                                  env:
                                    items:
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          properties:
                                            configMapKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                            fieldRef:
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                              required:
                                              - fieldPath
                                              type: object
                                            fileKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                              required:
                                              - key
                                              - path
                                              - volumeName
                                              type: object
                                            resourceFieldRef:
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                resource:
                                                  type: string
                                              required:
                                              - resource
                                              type: object
                                            secretKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                          type: object
                                      required:
                                      - name
                                      type: object
                                    type: array
                                  envFrom:
                                    items:
                                      properties:
                                        configMapRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                        prefix:
                                          type: string
                                        secretRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                      type: object
                                    type: array
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    properties:
                                      postStart:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      preStop:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      stopSignal:
                                        type: string
                                    type: object
                                  livenessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  name:
                                    type: string
                                  ports:
                                    items:
                                      properties:
                                        containerPort:
                                          format: int32
                                          type: integer
                                        hostIP:
                                          type: string
                                        hostPort:
                                          format: int32
                                          type: integer
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                      required:
                                      - containerPort
                                      type: object
                                    type: array
                                  readinessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  resizePolicy:
                                    items:
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                      required:
                                      - resourceName
                                      - restartPolicy
                                      type: object
                                    type: array
                                  resources:
                                    properties:
                                      claims:
                                        items:
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                          required:
                                          - name
                                          type: object
                                        type: array
                                      limits:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                      requests:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                    type: object
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    items:
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              items:
                                                format: int32
                                                type: integer
                                              type: array
                                          required:
                                          - operator
                                          type: object
                                      required:
                                      - action
                                      type: object
                                    type: array
                                  securityContext:
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      capabilities:
                                        properties:
                                          add:
                                            items:
                                              type: string
                                            type: array
                                          drop:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        format: int64
                                        type: integer
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        format: int64
                                        type: integer
                                      seLinuxOptions:
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                        type: object
                                      seccompProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      windowsOptions:
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                        type: object
                                    type: object
                                  startupProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  targetContainerName:
                                    type: string
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    items:
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                      required:
                                      - devicePath
                                      - name
                                      type: object
                                    type: array
                                  volumeMounts:
                                    items:
                                      properties:
                                        bindMountOptions:
                                          items:
                                            type: string
                                          type: array
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                      required:
                                      - mountPath
                                      - name
                                      type: object
                                    type: array
                                  workingDir:
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            evictionResponders:
                              items:
                                properties:
                                  name:
                                    type: string
                                  priority:
                                    format: int32
                                    type: integer
                                required:
                                - name
                                - priority
                                type: object
                              type: array
                            hostAliases:
                              items:
                                properties:
                                  hostnames:
                                    items:
                                      type: string
                                    type: array
                                  ip:
                                    type: string
                                required:
                                - ip
                                type: object
                              type: array
                            hostIPC:
                              type: boolean
                            hostNetwork:
                              type: boolean
                            hostPID:
                              type: boolean
                            hostUsers:
                              type: boolean
                            hostname:
                              type: string
                            hostnameOverride:
                              type: string
                            imagePullSecrets:
                              items:
                                properties:
                                  name:
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            initContainers:
                              items:
                                properties:
                                  args:
                                    items:
                                      type: string
                                    type: array
                                  command:
                                    items:
                                      type: string
                                    type: array
                                  env:
                                    items:
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          properties:
                                            configMapKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                            fieldRef:
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                              required:
                                              - fieldPath
                                              type: object
                                            fileKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                              required:
                                              - key
                                              - path
                                              - volumeName
                                              type: object
                                            resourceFieldRef:
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                resource:
                                                  type: string
                                              required:
                                              - resource
                                              type: object
                                            secretKeyRef:
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - key
                                              - name
                                              type: object
                                          type: object
                                      required:
                                      - name
                                      type: object
                                    type: array
                                  envFrom:
                                    items:
                                      properties:
                                        configMapRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                        prefix:
                                          type: string
                                        secretRef:
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                          required:
                                          - name
                                          type: object
                                      type: object
                                    type: array
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    properties:
                                      postStart:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      preStop:
                                        properties:
                                          exec:
                                            properties:
                                              command:
                                                items:
                                                  type: string
                                                type: array
                                            type: object
                                          httpGet:
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                items:
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                                  required:
                                                  - name
                                                  - value
                                                  type: object
                                                type: array
                                              path:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                            required:
                                            - port
                                            type: object
                                          sleep:
                                            properties:
                                              seconds:
                                                format: int64
                                                type: integer
                                            required:
                                            - seconds
                                            type: object
                                          tcpSocket:
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                x-kubernetes-int-or-string: true
                                            required:
                                            - port
                                            type: object
                                        type: object
                                      stopSignal:
                                        type: string
                                    type: object
                                  livenessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  name:
                                    type: string
                                  ports:
                                    items:
                                      properties:
                                        containerPort:
                                          format: int32
                                          type: integer
                                        hostIP:
                                          type: string
                                        hostPort:
                                          format: int32
                                          type: integer
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                      required:
                                      - containerPort
                                      type: object
                                    type: array
                                  readinessProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  resizePolicy:
                                    items:
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                      required:
                                      - resourceName
                                      - restartPolicy
                                      type: object
                                    type: array
                                  resources:
                                    properties:
                                      claims:
                                        items:
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                          required:
                                          - name
                                          type: object
                                        type: array
                                      limits:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                      requests:
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                        type: object
                                    type: object
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    items:
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              items:
                                                format: int32
                                                type: integer
                                              type: array
                                          required:
                                          - operator
                                          type: object
                                      required:
                                      - action
                                      type: object
                                    type: array
                                  securityContext:
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      capabilities:
                                        properties:
                                          add:
                                            items:
                                              type: string
                                            type: array
                                          drop:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        format: int64
                                        type: integer
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        format: int64
                                        type: integer
                                      seLinuxOptions:
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                        type: object
                                      seccompProfile:
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                        required:
                                        - type
                                        type: object
                                      windowsOptions:
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                        type: object
                                    type: object
                                  startupProbe:
                                    properties:
                                      exec:
                                        properties:
                                          command:
                                            items:
                                              type: string
                                            type: array
                                        type: object
                                      failureThreshold:
                                        format: int32
                                        type: integer
                                      grpc:
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            format: int32
                                            type: integer
                                          service:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      httpGet:
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            items:
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                              required:
                                              - name
                                              - value
                                              type: object
                                            type: array
                                          path:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                        required:
                                        - port
                                        type: object
                                      initialDelaySeconds:
                                        format: int32
                                        type: integer
                                      periodSeconds:
                                        format: int32
                                        type: integer
                                      successThreshold:
                                        format: int32
                                        type: integer
                                      tcpSocket:
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            x-kubernetes-int-or-string: true
                                        required:
                                        - port
                                        type: object
                                      terminationGracePeriodSeconds:
                                        format: int64
                                        type: integer
                                      timeoutSeconds:
                                        format: int32
                                        type: integer
                                    type: object
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    items:
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                      required:
                                      - devicePath
                                      - name
                                      type: object
                                    type: array
                                  volumeMounts:
                                    items:
                                      properties:
                                        bindMountOptions:
                                          items:
                                            type: string
                                          type: array
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                      required:
                                      - mountPath
                                      - name
                                      type: object
                                    type: array
                                  workingDir:
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            nodeName:
                              type: string
                            nodeSelector:
                              additionalProperties:
                                type: string
                              type: object
                            os:
                              properties:
                                name:
                                  type: string
                              required:
                              - name
                              type: object
                            overhead:
                              additionalProperties:
                                x-kubernetes-preserve-unknown-fields: true
                              type: object
                            preemptionPolicy:
                              type: string
                            priority:
                              format: int32
                              type: integer
                            priorityClassName:
                              type: string
                            readinessGates:
                              items:
                                properties:
                                  conditionType:
                                    type: string
                                required:
                                - conditionType
                                type: object
                              type: array
                            resourceClaims:
                              items:
                                properties:
                                  name:
                                    type: string
                                  resourceClaimName:
                                    type: string
                                  resourceClaimTemplateName:
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            resources:
                              properties:
                                claims:
                                  items:
                                    properties:
                                      name:
                                        type: string
                                      request:
                                        type: string
                                    required:
                                    - name
                                    type: object
                                  type: array
                                limits:
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: object
                                requests:
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: object
                              type: object
                            restartPolicy:
                              type: string
                            runtimeClassName:
                              type: string
                            schedulerName:
                              type: string
                            schedulingGates:
                              items:
                                properties:
                                  name:
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            schedulingGroup:
                              properties:
                                podGroupName:
                                  type: string
                              type: object
                            securityContext:
                              properties:
                                appArmorProfile:
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                  required:
                                  - type
                                  type: object
                                fsGroup:
                                  format: int64
                                  type: integer
                                fsGroupChangePolicy:
                                  type: string
                                runAsGroup:
                                  format: int64
                                  type: integer
                                runAsNonRoot:
                                  type: boolean
                                runAsUser:
                                  format: int64
                                  type: integer
                                seLinuxChangePolicy:
                                  type: string
                                seLinuxOptions:
                                  properties:
                                    level:
                                      type: string
                                    role:
                                      type: string
                                    type:
                                      type: string
                                    user:
                                      type: string
                                  type: object
                                seccompProfile:
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                  required:
                                  - type
                                  type: object
                                supplementalGroups:
                                  items:
                                    format: int64
                                    type: integer
                                  type: array
                                supplementalGroupsPolicy:
                                  type: string
                                sysctls:
                                  items:
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                    required:
                                    - name
                                    - value
                                    type: object
                                  type: array
                                windowsOptions:
                                  properties:
                                    gmsaCredentialSpec:
                                      type: string
                                    gmsaCredentialSpecName:
                                      type: string
                                    hostProcess:
                                      type: boolean
                                    runAsUserName:
                                      type: string
                                  type: object
                              type: object
                            serviceAccount:
                              type: string
                            serviceAccountName:
                              type: string
                            setHostnameAsFQDN:
                              type: boolean
                            shareProcessNamespace:
                              type: boolean
                            subdomain:
                              type: string
                            terminationGracePeriodSeconds:
                              format: int64
                              type: integer
                            tolerations:
                              items:
                                properties:
                                  effect:
                                    type: string
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  tolerationSeconds:
                                    format: int64
                                    type: integer
                                  value:
                                    type: string
                                type: object
                              type: array
                            topologySpreadConstraints:
                              items:
                                properties:
                                  labelSelector:
                                    properties:
                                      matchExpressions:
                                        items:
                                          properties:
                                            key:
                                              type: string
                                            operator:
                                              type: string
                                            values:
                                              items:
                                                type: string
                                              type: array
                                          required:
                                          - key
                                          - operator
                                          type: object
                                        type: array
                                      matchLabels:
                                        additionalProperties:
                                          type: string
                                        type: object
                                    type: object
                                  matchLabelKeys:
                                    items:
                                      type: string
                                    type: array
                                  maxSkew:
                                    format: int32
                                    type: integer
                                  minDomains:
                                    format: int32
                                    type: integer
                                  nodeAffinityPolicy:
                                    type: string
                                  nodeTaintsPolicy:
                                    type: string
                                  topologyKey:
                                    type: string
                                  whenUnsatisfiable:
                                    type: string
                                required:
                                - maxSkew
                                - topologyKey
                                - whenUnsatisfiable
                                type: object
                              type: array
                            volumes:
                              items:
                                properties:
                                  awsElasticBlockStore:
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        format: int32
                                        type: integer
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                    required:
                                    - volumeID
                                    type: object
                                  azureDisk:
                                    properties:
                                      cachingMode:
                                        type: string
                                      diskName:
                                        type: string
                                      diskURI:
                                        type: string
                                      fsType:
                                        type: string
                                      kind:
                                        type: string
                                      readOnly:
                                        type: boolean
                                    required:
                                    - diskName
                                    - diskURI
                                    type: object
                                  azureFile:
                                    properties:
                                      readOnly:
                                        type: boolean
                                      secretName:
                                        type: string
                                      shareName:
                                        type: string
                                    required:
                                    - secretName
                                    - shareName
                                    type: object
                                  cephfs:
                                    properties:
                                      monitors:
                                        items:
                                          type: string
                                        type: array
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretFile:
                                        type: string
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      user:
                                        type: string
                                    required:
                                    - monitors
                                    type: object
                                  cinder:
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      volumeID:
                                        type: string
                                    required:
                                    - volumeID
                                    type: object
                                  configMap:
                                    properties:
                                      defaultMode:
                                        format: int32
                                        type: integer
                                      defaultUser:
                                        format: int64
                                        type: integer
                                      items:
                                        items:
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              format: int32
                                              type: integer
                                            path:
                                              type: string
                                            user:
                                              format: int64
                                              type: integer
                                          required:
                                          - key
                                          - path
                                          type: object
                                        type: array
                                      name:
                                        type: string
                                      optional:
                                        type: boolean
                                    required:
                                    - name
                                    type: object
                                  csi:
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      nodePublishSecretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      readOnly:
                                        type: boolean
                                      volumeAttributes:
                                        additionalProperties:
                                          type: string
                                        type: object
                                    required:
                                    - driver
                                    type: object
                                  downwardAPI:
                                    properties:
                                      defaultMode:
                                        format: int32
                                        type: integer
                                      defaultUser:
                                        format: int64
                                        type: integer
                                      items:
                                        items:
                                          properties:
                                            fieldRef:
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                              required:
                                              - fieldPath
                                              type: object
                                            mode:
                                              format: int32
                                              type: integer
                                            path:
                                              type: string
                                            resourceFieldRef:
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                resource:
                                                  type: string
                                              required:
                                              - resource
                                              type: object
                                            user:
                                              format: int64
                                              type: integer
                                          required:
                                          - path
                                          type: object
                                        type: array
                                    type: object
                                  emptyDir:
                                    properties:
                                      medium:
                                        type: string
                                      mode:
                                        format: int32
                                        type: integer
                                      sizeLimit:
                                        x-kubernetes-preserve-unknown-fields: true
                                    type: object
                                  ephemeral:
                                    properties:
                                      volumeClaimTemplate:
                                        properties:
                                          metadata:
                                            properties:
                                              annotations:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                              creationTimestamp:
                                                format: date-time
                                                type: string
                                              deletionGracePeriodSeconds:
                                                format: int64
                                                type: integer
                                              deletionTimestamp:
                                                format: date-time
                                                type: string
                                              finalizers:
                                                items:
                                                  type: string
                                                type: array
                                              generateName:
                                                type: string
                                              generation:
                                                format: int64
                                                type: integer
                                              labels:
                                                additionalProperties:
                                                  type: string
                                                type: object
                                              managedFields:
                                                items:
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    fieldsType:
                                                      type: string
                                                    fieldsV1:
                                                      type: object
                                                    manager:
                                                      type: string
                                                    operation:
                                                      type: string
                                                    subresource:
                                                      type: string
                                                    time:
                                                      format: date-time
                                                      type: string
                                                  type: object
                                                type: array
                                              name:
                                                type: string
                                              namespace:
                                                type: string
                                              ownerReferences:
                                                items:
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    blockOwnerDeletion:
                                                      type: boolean
                                                    controller:
                                                      type: boolean
                                                    kind:
                                                      type: string
                                                    name:
                                                      type: string
                                                    uid:
                                                      type: string
                                                  required:
                                                  - apiVersion
                                                  - kind
                                                  - name
                                                  - uid
                                                  type: object
                                                type: array
                                              resourceVersion:
                                                type: string
                                              selfLink:
                                                type: string
                                              uid:
                                                type: string
                                            type: object
                                          spec:
                                            properties:
                                              accessModes:
                                                items:
                                                  type: string
                                                type: array
                                              dataSource:
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                                required:
                                                - kind
                                                - name
                                                type: object
                                              dataSourceRef:
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                                  namespace:
                                                    type: string
                                                required:
                                                - kind
                                                - name
                                                type: object
                                              resources:
                                                properties:
                                                  limits:
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: object
                                                  requests:
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: object
                                                type: object
                                              selector:
                                                properties:
                                                  matchExpressions:
                                                    items:
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          items:
                                                            type: string
                                                          type: array
                                                      required:
                                                      - key
                                                      - operator
                                                      type: object
                                                    type: array
                                                  matchLabels:
                                                    additionalProperties:
                                                      type: string
                                                    type: object
                                                type: object
                                              storageClassName:
                                                type: string
                                              volumeAttributesClassName:
                                                type: string
                                              volumeMode:
                                                type: string
                                              volumeName:
                                                type: string
                                            type: object
                                        required:
                                        - spec
                                        type: object
                                    type: object
                                  fc:
                                    properties:
                                      fsType:
                                        type: string
                                      lun:
                                        format: int32
                                        type: integer
                                      readOnly:
                                        type: boolean
                                      targetWWNs:
                                        items:
                                          type: string
                                        type: array
                                      wwids:
                                        items:
                                          type: string
                                        type: array
                                    type: object
                                  flexVolume:
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      options:
                                        additionalProperties:
                                          type: string
                                        type: object
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                    required:
                                    - driver
                                    type: object
                                  flocker:
                                    properties:
                                      datasetName:
                                        type: string
                                      datasetUUID:
                                        type: string
                                    type: object
                                  gcePersistentDisk:
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        format: int32
                                        type: integer
                                      pdName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                    required:
                                    - pdName
                                    type: object
                                  gitRepo:
                                    properties:
                                      directory:
                                        type: string
                                      repository:
                                        type: string
                                      revision:
                                        type: string
                                    required:
                                    - repository
                                    type: object
                                  glusterfs:
                                    properties:
                                      endpoints:
                                        type: string
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                    required:
                                    - endpoints
                                    - path
                                    type: object
                                  hostPath:
                                    properties:
                                      path:
                                        type: string
                                      type:
                                        type: string
                                    required:
                                    - path
                                    type: object
                                  image:
                                    properties:
                                      pullPolicy:
                                        type: string
                                      reference:
                                        type: string
                                    type: object
                                  iscsi:
                                    properties:
                                      chapAuthDiscovery:
                                        type: boolean
                                      chapAuthSession:
                                        type: boolean
                                      fsType:
                                        type: string
                                      initiatorName:
                                        type: string
                                      iqn:
                                        type: string
                                      iscsiInterface:
                                        type: string
                                      lun:
                                        format: int32
                                        type: integer
                                      portals:
                                        items:
                                          type: string
                                        type: array
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      targetPortal:
                                        type: string
                                    required:
                                    - iqn
                                    - lun
                                    - targetPortal
                                    type: object
                                  name:
                                    type: string
                                  nfs:
                                    properties:
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      server:
                                        type: string
                                    required:
                                    - path
                                    - server
                                    type: object
                                  persistentVolumeClaim:
                                    properties:
                                      claimName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                    required:
                                    - claimName
                                    type: object
                                  photonPersistentDisk:
                                    properties:
                                      fsType:
                                        type: string
                                      pdID:
                                        type: string
                                    required:
                                    - pdID
                                    type: object
                                  portworxVolume:
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                    required:
                                    - volumeID
                                    type: object
                                  projected:
                                    properties:
                                      defaultMode:
                                        format: int32
                                        type: integer
                                      defaultUser:
                                        format: int64
                                        type: integer
                                      sources:
                                        items:
                                          properties:
                                            clusterTrustBundle:
                                              properties:
                                                labelSelector:
                                                  properties:
                                                    matchExpressions:
                                                      items:
                                                        properties:
                                                          key:
                                                            type: string
                                                          operator:
                                                            type: string
                                                          values:
                                                            items:
                                                              type: string
                                                            type: array
                                                        required:
                                                        - key
                                                        - operator
                                                        type: object
                                                      type: array
                                                    matchLabels:
                                                      additionalProperties:
                                                        type: string
                                                      type: object
                                                  type: object
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                signerName:
                                                  type: string
                                                user:
                                                  format: int64
                                                  type: integer
                                              required:
                                              - path
                                              type: object
                                            configMap:
                                              properties:
                                                items:
                                                  items:
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        format: int32
                                                        type: integer
                                                      path:
                                                        type: string
                                                      user:
                                                        format: int64
                                                        type: integer
                                                    required:
                                                    - key
                                                    - path
                                                    type: object
                                                  type: array
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - name
                                              type: object
                                            downwardAPI:
                                              properties:
                                                items:
                                                  items:
                                                    properties:
                                                      fieldRef:
                                                        properties:
                                                          apiVersion:
                                                            type: string
                                                          fieldPath:
                                                            type: string
                                                        required:
                                                        - fieldPath
                                                        type: object
                                                      mode:
                                                        format: int32
                                                        type: integer
                                                      path:
                                                        type: string
                                                      resourceFieldRef:
                                                        properties:
                                                          containerName:
                                                            type: string
                                                          divisor:
                                                            x-kubernetes-preserve-unknown-fields: true
                                                          resource:
                                                            type: string
                                                        required:
                                                        - resource
                                                        type: object
                                                      user:
                                                        format: int64
                                                        type: integer
                                                    required:
                                                    - path
                                                    type: object
                                                  type: array
                                              type: object
                                            podCertificate:
                                              properties:
                                                certificateChainPath:
                                                  type: string
                                                credentialBundlePath:
                                                  type: string
                                                keyPath:
                                                  type: string
                                                keyType:
                                                  type: string
                                                maxExpirationSeconds:
                                                  format: int32
                                                  type: integer
                                                signerName:
                                                  type: string
                                                user:
                                                  format: int64
                                                  type: integer
                                                userAnnotations:
                                                  additionalProperties:
                                                    type: string
                                                  type: object
                                              required:
                                              - keyType
                                              - signerName
                                              type: object
                                            secret:
                                              properties:
                                                items:
                                                  items:
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        format: int32
                                                        type: integer
                                                      path:
                                                        type: string
                                                      user:
                                                        format: int64
                                                        type: integer
                                                    required:
                                                    - key
                                                    - path
                                                    type: object
                                                  type: array
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                              required:
                                              - name
                                              type: object
                                            serviceAccountToken:
                                              properties:
                                                audience:
                                                  type: string
                                                expirationSeconds:
                                                  format: int64
                                                  type: integer
                                                path:
                                                  type: string
                                                user:
                                                  format: int64
                                                  type: integer
                                              required:
                                              - path
                                              type: object
                                          type: object
                                        type: array
                                    type: object
                                  quobyte:
                                    properties:
                                      group:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      registry:
                                        type: string
                                      tenant:
                                        type: string
                                      user:
                                        type: string
                                      volume:
                                        type: string
                                    required:
                                    - registry
                                    - volume
                                    type: object
                                  rbd:
                                    properties:
                                      fsType:
                                        type: string
                                      image:
                                        type: string
                                      keyring:
                                        type: string
                                      monitors:
                                        items:
                                          type: string
                                        type: array
                                      pool:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      user:
                                        type: string
                                    required:
                                    - image
                                    - monitors
                                    type: object
                                  scaleIO:
                                    properties:
                                      fsType:
                                        type: string
                                      gateway:
                                        type: string
                                      protectionDomain:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      sslEnabled:
                                        type: boolean
                                      storageMode:
                                        type: string
                                      storagePool:
                                        type: string
                                      system:
                                        type: string
                                      volumeName:
                                        type: string
                                    required:
                                    - gateway
                                    - secretRef
                                    - system
                                    type: object
                                  secret:
                                    properties:
                                      defaultMode:
                                        format: int32
                                        type: integer
                                      defaultUser:
                                        format: int64
                                        type: integer
                                      items:
                                        items:
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              format: int32
                                              type: integer
                                            path:
                                              type: string
                                            user:
                                              format: int64
                                              type: integer
                                          required:
                                          - key
                                          - path
                                          type: object
                                        type: array
                                      optional:
                                        type: boolean
                                      secretName:
                                        type: string
                                    type: object
                                  storageos:
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        properties:
                                          name:
                                            type: string
                                        required:
                                        - name
                                        type: object
                                      volumeName:
                                        type: string
                                      volumeNamespace:
                                        type: string
                                    type: object
                                  vsphereVolume:
                                    properties:
                                      fsType:
                                        type: string
                                      storagePolicyID:
                                        type: string
                                      storagePolicyName:
                                        type: string
                                      volumePath:
                                        type: string
                                    required:
                                    - volumePath
                                    type: object
                                required:
                                - name
                                type: object
                              type: array
                          required:
                          - containers
                          type: object
                      required:
                      - spec
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: "replicas is below minReplicas: raise replicas, or lower minReplicas first"
                    rule: "!has(self.minReplicas) || !has(self.replicas) || self.replicas == 0 || self.minReplicas <= self.replicas"
                  - message: "replicas is above maxReplicas: lower replicas, or raise maxReplicas first"
                    rule: "!has(self.maxReplicas) || !has(self.replicas) || self.replicas <= self.maxReplicas"
                  - message: "keep replicas: to let the brain choose the size, set minReplicas and maxReplicas"
                    rule: has(self.replicas) || !has(oldSelf.replicas) || oldSelf.replicas == 0
                  - message: "minReplicas is above maxReplicas: lower the one, or raise the other"
                    rule: "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas"
                description: |-
                  The job's pools of identical pods, by name. Most jobs have one, named `worker`, which is the one
                  that `kubectl scale` resizes. All pools train together, ranked in the order of their names.
                  A pool `ps` makes it a parameter-server job, with the pools `ps`, `worker`, `chief` and `evaluator`.
                  `dlrover-master` is accepted from DLRover's manifests, and has no effect.
                maxProperties: 16
                type: object
                x-kubernetes-validations:
                - message: add a pool, usually named `worker`
                  rule: self.exists(name, name != 'dlrover-master')
                - message: name each pool with at most 30 lower-case letters, digits and hyphens
                  rule: self.all(name, name.matches('^[a-z0-9]([-a-z0-9]{0,28}[a-z0-9])?$'))
                - message: >-
                    beside the pool `ps`, give a pool `worker`, and no others than `chief` and
                    `evaluator`
                  rule: "!('ps' in self) || ('worker' in self && self.all(name, name in ['ps', 'worker', 'chief', 'evaluator', 'dlrover-master']))"
                - message: "a parameter-server job has one chief: set its replicas to 1"
                  rule: "!('ps' in self) || !('chief' in self) || !has(self['chief'].replicas) || self['chief'].replicas <= 1"
                - message: "each pod of a parameter-server job runs one task: remove processesPerPod"
                  rule: "!('ps' in self) || self.all(name, !has(self[name].processesPerPod) || self[name].processesPerPod == 1)"
                - message: "a job cannot gain or lose its pool `ps`: make a new job"
                  rule: ('ps' in self) == ('ps' in oldSelf)
                - message: >-
                    a `template` is required in each pool, but for the chief and evaluator beside a
                    pool `ps`
                  rule: >-
                    self.all(name, has(self[name].template) || name == 'dlrover-master' || ('ps' in
                    self && name in ['chief', 'evaluator']))
                - message: with several containers, name the one that trains `main`
                  rule: >-
                    self.all(name, name == 'dlrover-master' || !has(self[name].template) ||
                    (size(self[name].template.spec.containers) <= 1 ||
                    self[name].template.spec.containers.exists(c, c.name == 'main')))
                - message: "give the main one of the containers a `command`, such as [python, train.py]: Flexor cannot see an image's ENTRYPOINT"
                  rule: >-
                    self.all(name, name == 'dlrover-master' || !has(self[name].template) ||
                    (self[name].template.spec.containers.all(c, (size(self[name].template.spec.containers) >
                    1 && c.name != 'main') || (has(c.command) && size(c.command) > 0))))
                - message: set `image` on all containers
                  rule: >-
                    self.all(name, name == 'dlrover-master' || !has(self[name].template) ||
                    (self[name].template.spec.containers.all(c, has(c.image) && c.image != '')))
              resizeDeadline:
                description: |-
                  How long a resize waits for the script's next save. After that it goes ahead, and the steps
                  since the last save are lost. Default: 5m.
                maxLength: 24
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write a length of time with its unit, such as 500ms, 5s or 10m
                  rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
              resourceLimits:
                description: The most that Flexor may raise the job's size and resources to.
                nullable: true
                properties:
                  cpu:
                    description: >-
                      The CPUs that all pods together request, such as "64". The brain grows the job
                      no further.
                    maxLength: 24
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: write a number of processors, such as 64 or 500m
                      rule: self.matches('^[0-9]+([.][0-9]+)?m?$')
                  gpu:
                    description: >-
                      The accelerators of all pods together, such as "16". The brain grows the job no
                      further.
                    maxLength: 24
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: write a whole number of accelerators
                      rule: self.matches('^[0-9]+$')
                  memory:
                    description: |-
                      The memory limits of all main containers together, such as "512Gi". A pod that runs out of memory
                      is replaced by one with twice as much, up to this, and the brain grows the job no further.
                      Default: four times what the templates give.
                    maxLength: 24
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: write an amount of memory, such as 512Gi
                      rule: self.matches('^[0-9]+([.][0-9]+)?([KMGTP]i|[kMGTP])?$')
                type: object
              sizeUnit:
                description: |-
                  The number of pods in a round is a multiple of this, and surplus pods wait.
                  Default: the launcher's --node-unit, else 1.
                maximum: 100000.0
                minimum: 1.0
                nullable: true
                type: integer
              startWait:
                description: |-
                  Once there are enough pods to start or to grow, how long to wait for others that are on their
                  way. Pods that cannot be scheduled or pull their image are never waited for. Default: 15s.
                maxLength: 24
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: write a length of time with its unit, such as 500ms, 5s or 10m
                  rule: self.matches('^([0-9]{1,5}([.][0-9]{1,3})?(ms|s|m|h))+$')
              strategy:
                description: |-
                  How the model is spread over the ranks. Rounds take only sizes that it fits, and surplus pods wait. An edit
                  restarts the workers, as one planned resize. Default: the launcher's --strategy, else the one that the script
                  gives flexor.auto_accelerate, else that of the latest checkpoint.
                nullable: true
                properties:
                  activationCheckpointing:
                    description: "Whether layers compute their activations again in the backward pass. Default: false."
                    nullable: true
                    type: boolean
                  alternatives:
                    description: |-
                      Variants for sizes that the main one does not fit. The first that fits is used. Each inherits the keys that it
                      leaves out, but `mesh`, `pools` and `layerSplit` only if it sets neither `mesh` nor `pools`.
                    items:
                      description: One way to spread the model.
                      properties:
                        activationCheckpointing:
                          description: "Whether layers compute their activations again in the backward pass. Default: false."
                          nullable: true
                          type: boolean
                        compile:
                          description: "Whether to use torch.compile. Default: false."
                          nullable: true
                          type: boolean
                        kernels:
                          description: "Which of Flexor's kernels replace the model's own. Default: none."
                          items:
                            description: One of Flexor's kernels.
                            enum:
                            - attention
                            - moe
                            - moe_fp8
                            type: string
                          maxItems: 2
                          nullable: true
                          type: array
                        layerSplit:
                          description: "The layers of each pipeline stage. Default: in proportion to the stages' speed."
                          items:
                            maximum: 100000.0
                            minimum: 1.0
                            type: integer
                          maxItems: 1024
                          minItems: 1
                          nullable: true
                          type: array
                        mesh:
                          description: "How many ranks each kind of parallelism has. Default: data parallelism alone."
                          nullable: true
                          properties:
                            context:
                              description: "Ranks that divide each sequence, for scripts that do that themselves. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            data:
                              description: "Copies of the model that take different samples. Default: `auto`, or 1 if another is."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                            expert:
                              description: "Ranks that divide the experts. It takes no more ranks, and must divide data x context. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            pipeline:
                              description: "Stages that divide the layers. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                            tensor:
                              description: "Ranks that divide each layer. They are always in one pod. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                          type: object
                        pools:
                          additionalProperties:
                            description: One pool's part of the pipeline.
                            properties:
                              layerSplit:
                                description: The layers of each of this pool's stages.
                                items:
                                  maximum: 100000.0
                                  minimum: 1.0
                                  type: integer
                                maxItems: 1024
                                minItems: 1
                                nullable: true
                                type: array
                              mesh:
                                description: "The mesh over this pool's ranks. Default: one stage, with data parallelism alone."
                                nullable: true
                                properties:
                                  context:
                                    description: "Ranks that divide each sequence, for scripts that do that themselves. Default: 1."
                                    maximum: 1000000.0
                                    minimum: 1.0
                                    nullable: true
                                    type: integer
                                  data:
                                    description: "Copies of the model that take different samples. Default: `auto`, or 1 if another is."
                                    maximum: 1000000.0
                                    minimum: 1.0
                                    nullable: true
                                    pattern: ^auto$
                                    x-kubernetes-int-or-string: true
                                  expert:
                                    description: "Ranks that divide the experts. It takes no more ranks, and must divide data x context. Default: 1."
                                    maximum: 1000000.0
                                    minimum: 1.0
                                    nullable: true
                                    type: integer
                                  pipeline:
                                    description: "Stages that divide the layers. Default: 1."
                                    maximum: 1000000.0
                                    minimum: 1.0
                                    nullable: true
                                    pattern: ^auto$
                                    x-kubernetes-int-or-string: true
                                  tensor:
                                    description: "Ranks that divide each layer. They are always in one pod. Default: 1."
                                    maximum: 1000000.0
                                    minimum: 1.0
                                    nullable: true
                                    pattern: ^auto$
                                    x-kubernetes-int-or-string: true
                                type: object
                            type: object
                          description: "Instead of `mesh`: a mesh for each of the job's pools, whose stages follow one another in one pipeline."
                          maxProperties: 16
                          minProperties: 1
                          nullable: true
                          type: object
                        precision:
                          description: "What the model computes in. Its weights stay as they are. Default: `fp32`."
                          enum:
                          - fp32
                          - bf16
                          - fp16
                          - null
                          nullable: true
                          type: string
                        sharding:
                          description: |-
                            What is sharded across the data-parallel ranks: nothing, the optimizer's state (`zero1`), everything
                            (`fsdp`), or everything within each pod (`hsdp`). Default: `none`.
                          enum:
                          - none
                          - zero1
                          - fsdp
                          - hsdp
                          - null
                          nullable: true
                          type: string
                      type: object
                    maxItems: 16
                    nullable: true
                    type: array
                  compile:
                    description: "Whether to use torch.compile. Default: false."
                    nullable: true
                    type: boolean
                  kernels:
                    description: "Which of Flexor's kernels replace the model's own. Default: none."
                    items:
                      description: One of Flexor's kernels.
                      enum:
                      - attention
                      - moe
                      - moe_fp8
                      type: string
                    maxItems: 2
                    nullable: true
                    type: array
                  layerSplit:
                    description: "The layers of each pipeline stage. Default: in proportion to the stages' speed."
                    items:
                      maximum: 100000.0
                      minimum: 1.0
                      type: integer
                    maxItems: 1024
                    minItems: 1
                    nullable: true
                    type: array
                  layers:
                    description: How many layers the model has. A `layerSplit` must add up to it.
                    maximum: 100000.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  mesh:
                    description: "How many ranks each kind of parallelism has. Default: data parallelism alone."
                    nullable: true
                    properties:
                      context:
                        description: "Ranks that divide each sequence, for scripts that do that themselves. Default: 1."
                        maximum: 1000000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      data:
                        description: "Copies of the model that take different samples. Default: `auto`, or 1 if another is."
                        maximum: 1000000.0
                        minimum: 1.0
                        nullable: true
                        pattern: ^auto$
                        x-kubernetes-int-or-string: true
                      expert:
                        description: "Ranks that divide the experts. It takes no more ranks, and must divide data x context. Default: 1."
                        maximum: 1000000.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                      pipeline:
                        description: "Stages that divide the layers. Default: 1."
                        maximum: 1000000.0
                        minimum: 1.0
                        nullable: true
                        pattern: ^auto$
                        x-kubernetes-int-or-string: true
                      tensor:
                        description: "Ranks that divide each layer. They are always in one pod. Default: 1."
                        maximum: 1000000.0
                        minimum: 1.0
                        nullable: true
                        pattern: ^auto$
                        x-kubernetes-int-or-string: true
                    type: object
                  pools:
                    additionalProperties:
                      description: One pool's part of the pipeline.
                      properties:
                        layerSplit:
                          description: The layers of each of this pool's stages.
                          items:
                            maximum: 100000.0
                            minimum: 1.0
                            type: integer
                          maxItems: 1024
                          minItems: 1
                          nullable: true
                          type: array
                        mesh:
                          description: "The mesh over this pool's ranks. Default: one stage, with data parallelism alone."
                          nullable: true
                          properties:
                            context:
                              description: "Ranks that divide each sequence, for scripts that do that themselves. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            data:
                              description: "Copies of the model that take different samples. Default: `auto`, or 1 if another is."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                            expert:
                              description: "Ranks that divide the experts. It takes no more ranks, and must divide data x context. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              type: integer
                            pipeline:
                              description: "Stages that divide the layers. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                            tensor:
                              description: "Ranks that divide each layer. They are always in one pod. Default: 1."
                              maximum: 1000000.0
                              minimum: 1.0
                              nullable: true
                              pattern: ^auto$
                              x-kubernetes-int-or-string: true
                          type: object
                      type: object
                    description: "Instead of `mesh`: a mesh for each of the job's pools, whose stages follow one another in one pipeline."
                    maxProperties: 16
                    minProperties: 1
                    nullable: true
                    type: object
                  precision:
                    description: "What the model computes in. Its weights stay as they are. Default: `fp32`."
                    enum:
                    - fp32
                    - bf16
                    - fp16
                    - null
                    nullable: true
                    type: string
                  sharding:
                    description: |-
                      What is sharded across the data-parallel ranks: nothing, the optimizer's state (`zero1`), everything
                      (`fsdp`), or everything within each pod (`hsdp`). Default: `none`.
                    enum:
                    - none
                    - zero1
                    - fsdp
                    - hsdp
                    - null
                    nullable: true
                    type: string
                  version:
                    description: The version of this format.
                    enum:
                    - 1
                    minimum: 0.0
                    type: integer
                required:
                - version
                type: object
              strategyFrom:
                description: |-
                  A file or a ConfigMap with the strategy, instead of `strategy`. The job's first pods read it, and pass it on
                  to later pods.
                nullable: true
                properties:
                  configMap:
                    description: The name of a ConfigMap in the job's namespace.
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                  file:
                    description: >-
                      A file in the main container. A relative path starts from the container's
                      working folder.
                    maxLength: 4096
                    minLength: 1
                    nullable: true
                    type: string
                  key:
                    description: "The key in that ConfigMap. Default: strategy.yaml."
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set either `file` or `configMap`
                  rule: has(self.file) != has(self.configMap)
                - message: "`key` is for a `configMap`: remove it"
                  rule: has(self.configMap) || !has(self.key)
              suspend:
                description: >-
                  While true, the job has no pods. Running ones are deleted once their latest
                  snapshot is in storage.
                nullable: true
                type: boolean
              topologyKey:
                description: >-
                  A label of nodes, such as topology.kubernetes.io/zone. Within each pool, ranks
                  are in the order of its values.
                maxLength: 317
                nullable: true
                pattern: ^([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$
                type: string
              totalSteps:
                description: |-
                  How many steps the script will take. The brain uses it to favour jobs that are nearly done.
                  It does not end the job. Default: what flexor.Loop says, else the steps of the workload's last run.
                minimum: 1.0
                nullable: true
                type: integer
              ttlSecondsAfterFinished:
                description: "Deletes the job and its pods this many seconds after it succeeds or fails. Default: never."
                maximum: 2147483647.0
                minimum: 0.0
                nullable: true
                type: integer
              workload:
                description: |-
                  Jobs of one namespace with the same workload and hardware share what the brain has measured.
                  Default: a digest of the main container's image, command and variables.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
            required:
            - replicaSpecs
            type: object
            x-kubernetes-validations:
            - message: "give the strategy once: remove `strategy` or `strategyFrom`"
              rule: "!has(self.strategy) || !has(self.strategyFrom)"
            - message: "ParameterServerStrategy needs a pool `ps`, and AllreduceStrategy allows none: change distributionStrategy, or the pools"
              rule: "!has(self.distributionStrategy) || (self.distributionStrategy == 'ParameterServerStrategy') == ('ps' in self.replicaSpecs)"
            - message: "a strategy is for all-reduce jobs: remove it, or the pool `ps`"
              rule: "!('ps' in self.replicaSpecs) || (!has(self.strategy) && !has(self.strategyFrom))"
          status:
            description: What the job is doing, and what has happened to it.
            nullable: true
            properties:
              avoidedNodes:
                description: The nodes that the job's new pods avoid because of its faults, oldest first.
                items:
                  description: A node that new pods avoid.
                  properties:
                    name:
                      description: Its name.
                      type: string
                    reason:
                      description: The kind of incident that it is blamed for.
                      type: string
                    until:
                      description: When pods stop avoiding it.
                      format: date-time
                      type: string
                  required:
                  - name
                  - reason
                  - until
                  type: object
                type: array
              completionTime:
                description: When the job succeeded or failed.
                format: date-time
                nullable: true
                type: string
              conditions:
                default: []
                description: |-
                  Running, Succeeded, Failed and Suspended; PodsReady, which says why pods are missing; Resizing;
                  Stalled; Straggling; CheckpointsDegraded; Storing, while pods stay until their snapshots are safe; StrategyRefused;
                  and SettingsIgnored, which lists what has no effect.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              firstStepTime:
                description: When the first step began.
                format: date-time
                nullable: true
                type: string
              formerPods:
                description: >-
                  The last 8 pods that failed or were stopped, oldest first, with the end of
                  their logs.
                items:
                  description: A pod that has ended, and may be gone.
                  properties:
                    lastLines:
                      description: The end of that container's log.
                      type: string
                    name:
                      description: Its name.
                      type: string
                    node:
                      description: The node that it ran on.
                      type: string
                    time:
                      description: When its main container ended.
                      format: date-time
                      type: string
                  required:
                  - lastLines
                  - name
                  - node
                  - time
                  type: object
                type: array
              goodput:
                description: "The time spent on steps that were kept, divided by the time since the first step began: 0 to 1."
                format: double
                nullable: true
                type: number
              incidents:
                default: []
                description: The 20 newest faults, oldest first.
                items:
                  description: A fault, and what it cost.
                  properties:
                    charged:
                      description: Whether it counted against `maxRestarts`.
                      type: boolean
                    downtimeSeconds:
                      description: The time from the last step before it to the first step after it.
                      format: double
                      nullable: true
                      type: number
                    lostPods:
                      description: "If a snapshot was lost: up to 16 pods that had held it and are gone."
                      items:
                        type: string
                      type: array
                    lostSteps:
                      description: |-
                        The steps taken after the one that the job resumed from. Until that is known, and for a script with its own
                        checkpoints, the steps since the last save. They are not counted in a parameter-server job.
                      minimum: 0.0
                      type: integer
                    message:
                      description: What happened. For a failed worker it ends with the last lines of the traceback.
                      type: string
                    node:
                      description: That pod's node.
                      nullable: true
                      type: string
                    pod:
                      description: The pod where it began.
                      nullable: true
                      type: string
                    reason:
                      description: |-
                        Its kind: WorkerFailed, WorkerHung, OutOfMemory, DeviceOutOfMemory, DeviceMissing, HardwareFault,
                        NetworkFault, CheckFailed, Straggler, PodFailed, PodLost, PodLeft, Evicted, Preempted or Partitioned.
                        RolledBack means that training resumed from an earlier step, and no fault explains it.
                      type: string
                    round:
                      description: The round that it ended.
                      minimum: 0.0
                      type: integer
                    time:
                      description: When it was diagnosed.
                      format: date-time
                      type: string
                  required:
                  - charged
                  - lostSteps
                  - message
                  - reason
                  - round
                  - time
                  type: object
                type: array
              lastPersist:
                description: The answer to the last `flexor persist`.
                nullable: true
                properties:
                  error:
                    description: Why nothing was stored.
                    nullable: true
                    type: string
                  request:
                    description: The value of the job's annotation `elastic.iml.github.io/persist`.
                    type: string
                  step:
                    description: The step that is in storage.
                    minimum: 0.0
                    nullable: true
                    type: integer
                required:
                - request
                type: object
              lastPlan:
                description: The last ScalePlan that was handled.
                nullable: true
                properties:
                  formerResources:
                    additionalProperties:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      type: object
                    description: |-
                      The resources that earlier plans gave the pools that this one changes. They are restored if the new pods do
                      not start.
                    type: object
                  message:
                    description: What it has done, or why it failed.
                    type: string
                  name:
                    description: Its name.
                    type: string
                  phase:
                    description: Its phase.
                    enum:
                    - Scaling
                    - Succeeded
                    - Failed
                    type: string
                  time:
                    description: When the operator began to apply it.
                    format: date-time
                    type: string
                  uid:
                    description: Its UID.
                    type: string
                required:
                - message
                - name
                - phase
                - time
                - uid
                type: object
              lastRetry:
                description: The last request from `flexor retry` that was handled.
                nullable: true
                type: string
              leavingPods:
                description: The pods that will be removed as soon as their pool has enough other warm pods.
                items:
                  description: A pod that is being removed or moved.
                  properties:
                    name:
                      description: Its name.
                      type: string
                    resources:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        The requests and limits of the replacement's main container, where they are not
                        the pool's.
                      type: object
                    shunsItsNode:
                      description: Whether its replacement must be on another node.
                      type: boolean
                    since:
                      description: When that was decided.
                      format: date-time
                      type: string
                  required:
                  - name
                  - since
                  type: object
                type: array
              ledger:
                default:
                  calmMilliseconds: 0
                  finishedLaunches: 0
                  keptMilliseconds: 0
                  keptSteps: 0
                  reachedStep: 0
                  round: 0
                  stepMicroseconds: 0
                description: "Internal: totals of the rounds that have ended."
                properties:
                  calmMilliseconds:
                    default: 0
                    description: The part of that time since the last failure that counted against `maxRestarts`.
                    minimum: 0.0
                    type: integer
                  finishedLaunches:
                    default: 0
                    description: How many of the launcher's calls of torchrun have finished.
                    minimum: 0.0
                    type: integer
                  keptMilliseconds:
                    default: 0
                    description: The time that those steps took.
                    minimum: 0.0
                    type: integer
                  keptSteps:
                    default: 0
                    description: The steps that were kept.
                    minimum: 0.0
                    type: integer
                  reachedStep:
                    default: 0
                    description: The step that the last round had reached, saved or not, or 0 if it finished.
                    minimum: 0.0
                    type: integer
                  round:
                    default: 0
                    description: The latest round that the totals include.
                    minimum: 0.0
                    type: integer
                  snapshotStep:
                    description: The number of the latest snapshot that is known to have been complete.
                    minimum: 0.0
                    nullable: true
                    type: integer
                  stepMicroseconds:
                    default: 0
                    description: The time of a step in that round.
                    minimum: 0.0
                    type: integer
                type: object
              nextPodId:
                default: 0
                description: "Internal: the id of the next pod. No pod of this job has had it, or a higher one."
                minimum: 0.0
                type: integer
              observedGeneration:
                description: The `metadata.generation` that this status describes.
                format: int64
                nullable: true
                type: integer
              phase:
                default: Pending
                description: A summary of the conditions.
                enum:
                - Pending
                - Running
                - Recovering
                - Suspended
                - Succeeded
                - Failed
                type: string
              raisedMemory:
                additionalProperties:
                  description: The memory limit of a pool's new pods.
                  properties:
                    isFinal:
                      description: >-
                        Whether it can rise no further, because the cluster had no room for a larger
                        pod.
                      type: boolean
                    mebibytes:
                      description: The limit.
                      minimum: 0.0
                      type: integer
                  required:
                  - isFinal
                  - mebibytes
                  type: object
                description: >-
                  The memory limit of new pods, for each pool that ran out of memory with its
                  template's limit.
                type: object
              replicas:
                default: 0
                description: How many pods the pool `worker` has, not counting spares, for `kubectl scale`.
                minimum: 0.0
                type: integer
              reservedRounds:
                default: 0
                description: "Internal: no round has had a higher number than this."
                minimum: 0.0
                type: integer
              restarts:
                default: 0
                description: The failures that count against `maxRestarts`.
                minimum: 0.0
                type: integer
              resumes:
                description: >-
                  Where the 20 newest rounds resumed training, oldest first, for a script with
                  flexor.Checkpointer or flexor.Loop.
                items:
                  description: Where a round resumed training.
                  properties:
                    inPlace:
                      description: >-
                        Whether the workers that were left went on with the state that they had.
                        Otherwise all were started again.
                      type: boolean
                    lostSteps:
                      description: The steps that the job had taken after that one.
                      minimum: 0.0
                      type: integer
                    round:
                      description: The round.
                      minimum: 0.0
                      type: integer
                    source:
                      description: Where that came from. With `Nothing`, the script found no snapshot.
                      enum:
                      - Memory
                      - Storage
                      - Nothing
                      type: string
                    step:
                      description: The step that it resumed from.
                      minimum: 0.0
                      type: integer
                    whyRestarted:
                      description: >-
                        Why all were started again, although the script had called
                        `flexor.init(resizable=True)`.
                      nullable: true
                      type: string
                  required:
                  - lostSteps
                  - round
                  - source
                  - step
                  type: object
                type: array
              round:
                default: 0
                description: The latest round. A round is one fixed set of pods. Numbers rise, and may skip.
                minimum: 0.0
                type: integer
              selector:
                default: ""
                description: The label selector of the pool `worker`, for `kubectl scale`.
                type: string
              sizing:
                additionalProperties:
                  description: One pool's size and resources, where they may differ from the spec's.
                  properties:
                    advisedReplicas:
                      description: "With `optimizeMode: advise`: the size that the brain would choose."
                      minimum: 0.0
                      nullable: true
                      type: integer
                    chosenBy:
                      default: Spec
                      description: >-
                        Who chose that size. The brain does not override a size from `Scale` or a
                        `ScalePlan`.
                      enum:
                      - Spec
                      - Brain
                      - Scale
                      - ScalePlan
                      type: string
                    decisions:
                      default: []
                      description: The 10 newest changes of size, oldest first.
                      items:
                        description: A change of size.
                        properties:
                          reason:
                            description: Why.
                            type: string
                          replicas:
                            description: The new size.
                            minimum: 0.0
                            type: integer
                          time:
                            description: When it was decided.
                            format: date-time
                            type: string
                        required:
                        - reason
                        - replicas
                        - time
                        type: object
                      type: array
                    enlargedMillicores:
                      additionalProperties:
                        minimum: 0.0
                        type: integer
                      description: >-
                        The CPU, in millicores, of each parameter server that the brain has enlarged,
                        by its index in the pool.
                      type: object
                    filledRequests:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        Requests that the template leaves out of the main container, estimated from
                        earlier runs.
                      type: object
                    reason:
                      default: ""
                      description: Why it has that size now.
                      type: string
                    replicas:
                      default: 0
                      description: How many pods it should have.
                      minimum: 0.0
                      type: integer
                    resources:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: >-
                        The main container's requests and limits from a ScalePlan. They apply until the
                        template is edited.
                      type: object
                    seen:
                      default:
                        replicas: 0
                        revision: ""
                      description: "Internal: the pool's spec as the operator last saw it, to detect what an edit has changed."
                      properties:
                        maxReplicas:
                          description: Its `maxReplicas`.
                          minimum: 0.0
                          nullable: true
                          type: integer
                        minReplicas:
                          description: Its `minReplicas`.
                          minimum: 0.0
                          nullable: true
                          type: integer
                        replicas:
                          default: 0
                          description: Its `replicas`.
                          minimum: 0.0
                          type: integer
                        revision:
                          default: ""
                          description: A digest of everything else that its pods are built from.
                          type: string
                      type: object
                  type: object
                description: "For each pool that the brain or a ScalePlan has sized: its size and resources, and why."
                type: object
              startTime:
                description: When the job was first seen, or last resumed.
                format: date-time
                nullable: true
                type: string
              status:
                description: The status that DLRover's operator wrote, if it ran this job before.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              step:
                default: 0
                description: |-
                  Optimizer steps so far, minus those that restarts lost by going back to the last save.
                  In a parameter-server job, the shards that have been finished.
                minimum: 0.0
                type: integer
              storedStep:
                description: >-
                  The step of the latest checkpoint in storage, for a script with
                  flexor.Checkpointer or flexor.Loop.
                minimum: 0.0
                nullable: true
                type: integer
              storedTime:
                description: When a checkpoint last reached storage.
                format: date-time
                nullable: true
                type: string
              timeline:
                description: >-
                  Up to 64 samples of the job's progress, oldest first. The longer it runs, the
                  further apart they are.
                items:
                  description: One sample of a job's progress.
                  properties:
                    step:
                      description: The job's `step`.
                      minimum: 0.0
                      type: integer
                    storedStep:
                      description: The job's `storedStep`.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    time:
                      description: When it was taken.
                      format: date-time
                      type: string
                    workers:
                      description: The workers that trained from then on.
                      minimum: 0.0
                      type: integer
                  required:
                  - step
                  - time
                  - workers
                  type: object
                type: array
              totalSteps:
                description: >-
                  The step at which training will end, going by `spec.totalSteps` or else by
                  flexor.Loop.
                minimum: 0.0
                nullable: true
                type: integer
              unstoredSince:
                description: Since when a snapshot has waited for storage.
                format: date-time
                nullable: true
                type: string
              usage:
                description: The job's recent speed and use of resources.
                nullable: true
                properties:
                  fixedBatch:
                    description: "Which batch stays the same at another size: the `Global` one, or that `PerRank`. Absent until it is known."
                    enum:
                    - Global
                    - PerRank
                    - null
                    nullable: true
                    type: string
                  globalBatch:
                    description: >-
                      The samples of a step on all ranks together, for a script that takes them from
                      DataLoaders.
                    minimum: 0.0
                    nullable: true
                    type: integer
                  gpuPercent:
                    description: The utilisation of NVIDIA GPUs.
                    maximum: 255.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  mebibytes:
                    default: 0
                    description: Memory use, without the page cache.
                    minimum: 0.0
                    type: integer
                  millicores:
                    default: 0
                    description: CPU use, in millicores.
                    minimum: 0.0
                    type: integer
                  podSeconds:
                    default: 0
                    description: The time that all pods have trained for, added up.
                    minimum: 0.0
                    type: integer
                  stepSeconds:
                    default: 0.0
                    description: The mean time of a step, over the last few seconds.
                    format: double
                    type: number
                type: object
              worldSize:
                default: 0
                description: How many workers the latest round has.
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: ElasticJob
        type: object
        x-kubernetes-validations:
        - message: "shorten metadata.name to 63 characters: it becomes a label on the job's pods"
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicaSpecs.worker.replicas
        statusReplicasPath: .status.replicas
      status: {}
---
# Generated from crates/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: scaleplans.elastic.iml.github.io
spec:
  group: elastic.iml.github.io
  names:
    kind: ScalePlan
    plural: scaleplans
    singular: scaleplan
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.ownerJob
      name: Job
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          One change to the pods of an ElasticJob. It wins over the brain, and leaves the
          job's spec alone.
        properties:
          spec:
            description: >-
              What to change. It is applied once, whole or not at all, and a later edit has
              no effect.
            properties:
              createPods:
                description: "Accepted from DLRover's manifests. It has no effect: Flexor names and ranks new pods itself."
                items:
                  description: One pod.
                  properties:
                    id:
                      description: Its id, in place of its name.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    name:
                      description: Its name.
                      nullable: true
                      type: string
                    rankIndex:
                      description: Its place in the pool. The name or the id tells that too.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    resource:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: "In `migratePods`: the `cpu` and `memory` of its replacement's main container."
                      type: object
                    service:
                      description: Its address. The name or the id tells that too.
                      nullable: true
                      type: string
                    type:
                      description: Its pool. The name or the id tells that too.
                      nullable: true
                      type: string
                  type: object
                nullable: true
                type: array
              migratePods:
                description: |-
                  Pods to replace: with other resources if they are given, and else on another node. Each trains on
                  until its replacement is warm.
                items:
                  description: One pod.
                  properties:
                    id:
                      description: Its id, in place of its name.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    name:
                      description: Its name.
                      nullable: true
                      type: string
                    rankIndex:
                      description: Its place in the pool. The name or the id tells that too.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    resource:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: "In `migratePods`: the `cpu` and `memory` of its replacement's main container."
                      type: object
                    service:
                      description: Its address. The name or the id tells that too.
                      nullable: true
                      type: string
                    type:
                      description: Its pool. The name or the id tells that too.
                      nullable: true
                      type: string
                  type: object
                maxItems: 1000
                nullable: true
                type: array
              ownerJob:
                description: |-
                  The name of the ElasticJob, in the same namespace. Without it, the plan's label `elasticjob.dlrover/name`
                  names the job, as in DLRover.
                maxLength: 253
                pattern: ^[a-z0-9][-a-z0-9.]*$
                type: string
              psHosts:
                description: "Accepted from DLRover's manifests. It has no effect: Flexor keeps track of addresses itself."
                items:
                  type: string
                nullable: true
                type: array
              removePods:
                description: >-
                  Pods to end. Their pool shrinks by as many, unless `replicaResourceSpecs` gives
                  its size.
                items:
                  description: One pod.
                  properties:
                    id:
                      description: Its id, in place of its name.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    name:
                      description: Its name.
                      nullable: true
                      type: string
                    rankIndex:
                      description: Its place in the pool. The name or the id tells that too.
                      minimum: 0.0
                      nullable: true
                      type: integer
                    resource:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: "In `migratePods`: the `cpu` and `memory` of its replacement's main container."
                      type: object
                    service:
                      description: Its address. The name or the id tells that too.
                      nullable: true
                      type: string
                    type:
                      description: Its pool. The name or the id tells that too.
                      nullable: true
                      type: string
                  type: object
                maxItems: 1000
                nullable: true
                type: array
              replicaResourceSpecs:
                additionalProperties:
                  description: A change to one pool.
                  properties:
                    replicas:
                      description: Its new size, within its `minReplicas` and `maxReplicas`.
                      maximum: 100000.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    resource:
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                      description: "The main container's new requests and limits, such as {cpu: 4, memory: 8Gi}. The pods are replaced."
                      type: object
                  type: object
                description: New sizes and resources, by the name of the pool.
                maxProperties: 16
                nullable: true
                type: object
            type: object
          status:
            description: What has become of the plan.
            nullable: true
            properties:
              createTime:
                description: When it was taken up.
                format: date-time
                nullable: true
                type: string
              finishTime:
                description: When it succeeded or failed.
                format: date-time
                nullable: true
                type: string
              message:
                default: ""
                description: What it has done, or why it failed.
                type: string
              phase:
                default: ""
                description: Scaling, Succeeded or Failed. A plan that has any phase is not taken up again.
                type: string
            type: object
        required:
        - spec
        title: ScalePlan
        type: object
    served: true
    storage: true
    subresources:
      status: {}
