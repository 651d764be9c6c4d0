apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "flexor.namespaced" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "flexor.jobRole" . }}
metadata:
  {{- include "flexor.jobRoleMetadata" . | nindent 2 }}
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
  {{- if .Values.networkPolicy.enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  {{- end }}
  {{- if not .Values.watchNamespace }}
  # To see what is free, to cap the bad nodes, and to read the labels that jobs order their ranks by.
  - apiGroups: [""]
    resources: [nodes, resourcequotas]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ include "flexor.jobRole" . }}Binding
metadata:
  {{- include "flexor.jobRoleMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ include "flexor.jobRole" . }}, name: flexor-jobs}
subjects:
  - {kind: ServiceAccount, name: flexor, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "flexor.namespaced" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [flexor-authority]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [flexor-bad-nodes{{ range until 16 }}, flexor-profiles-{{ . }}{{ end }}]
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "flexor.namespaced" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: flexor}
subjects:
  - {kind: ServiceAccount, name: flexor, namespace: {{ .Release.Namespace | quote }}}
