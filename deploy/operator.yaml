# Generated from charts/flexor by `make generate`. Apply crds.yaml first.
apiVersion: v1
kind: Namespace
metadata:
  name: flexor-system
---
# Source: flexor/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: flexor
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
  namespace: flexor-system
---
# Source: flexor/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-jobs
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
rules:
  - apiGroups: [elastic.iml.github.io]
    resources: [elasticjobs]
    verbs: [list, watch, delete]
  - apiGroups: [elastic.iml.github.io]
    resources: [scaleplans]
    verbs: [list, watch]
  - apiGroups: [elastic.iml.github.io]
    resources: [elasticjobs/status, scaleplans/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  # Each job's credentials. None of these verbs reads a Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create, update]
  # The addresses of the tasks of parameter-server jobs.
  - apiGroups: [""]
    resources: [services]
    verbs: [create, patch, deletecollection]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # For jobs that name a queue of Volcano's.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [create, patch]
  # To see what is free, to cap the bad nodes, and to read the labels that jobs order their ranks by.
  - apiGroups: [""]
    resources: [nodes, resourcequotas]
    verbs: [list, watch]
---
# Source: flexor/templates/user-roles.yaml
# Whoever may view or edit a namespace's workloads may do the same with its ElasticJobs and ScalePlans.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [elastic.iml.github.io]
    resources: [elasticjobs, elasticjobs/scale, elasticjobs/status, scaleplans, scaleplans/status]
    verbs: [get, list, watch]
---
# Source: flexor/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: flexor-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [elastic.iml.github.io]
    resources: [elasticjobs, elasticjobs/scale, scaleplans]
    verbs: [create, update, patch, delete, deletecollection]

---
# Source: flexor/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: flexor-jobs
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flexor-jobs}
subjects:
  - {kind: ServiceAccount, name: flexor, namespace: "flexor-system"}
---
# Source: flexor/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: flexor
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
  namespace: flexor-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [flexor-authority]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [flexor-bad-nodes, flexor-profiles-0, flexor-profiles-1, flexor-profiles-2, flexor-profiles-3, flexor-profiles-4, flexor-profiles-5, flexor-profiles-6, flexor-profiles-7, flexor-profiles-8, flexor-profiles-9, flexor-profiles-10, flexor-profiles-11, flexor-profiles-12, flexor-profiles-13, flexor-profiles-14, flexor-profiles-15]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [flexor]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [flexor-leader]
    verbs: [get, patch, update]
---
# Source: flexor/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: flexor
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
  namespace: flexor-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flexor}
subjects:
  - {kind: ServiceAccount, name: flexor, namespace: "flexor-system"}

---
# Source: flexor/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: flexor
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
  namespace: flexor-system
spec:
  selector:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
  ports:
    # Agents call the first port.
    - {name: agents, port: 8443, targetPort: agents}
    - {name: metrics, port: 8080, targetPort: metrics}

---
# Source: flexor/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: flexor
  labels:
    app.kubernetes.io/name: flexor
    app.kubernetes.io/component: operator
    app.kubernetes.io/version: "0.1.0"
  namespace: flexor-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: flexor
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: flexor
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: flexor
      enableServiceLinks: true
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: flexor
                    app.kubernetes.io/component: operator
      containers:
        - name: operator
          image: "localhost/flexor:dev"
          imagePullPolicy: IfNotPresent
          args:
            - operator
            - --service=flexor
            - --agent-image=localhost/flexor:dev
            - --agent-pull-policy=IfNotPresent
            - --bad-nodes-percent=10
            - --forgive-nodes-after=1h
          env:
            - {name: FLEXOR_LOG, value: "info"}
            - {name: FLEXOR_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: FLEXOR_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: agents, containerPort: 8443}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
