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
