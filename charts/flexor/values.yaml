# The image that `make image` builds. It runs the operator, and job pods copy their agent from it.
image:
  repository: localhost/flexor
  tag: dev
  pullPolicy: IfNotPresent

# Names of Secrets for pulling that image. They must exist in this namespace, and in each job's.
imagePullSecrets: []

crds:
  # Install and upgrade the CRDs with the chart. Either way, `helm uninstall` leaves them and the jobs alone.
  install: true

# One leads. The others are ready to, and send agents to it.
replicas: 2

# Run only the jobs of this namespace, with no rights outside it and the operator's own. Empty is all.
watchNamespace: ""

networkPolicy:
  # Let only job pods reach the operator's agent port, and only a job's own pods reach its pods.
  enabled: false

badNodes:
  # The most nodes that any pod avoids. Unless it is 0, one node of two or more may always be.
  maxPercent: 10
  forgiveAfter: 1h

# error, warn, info or debug.
logLevel: info

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: false
  alerts: false
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false
  # For all three, such as the `release` that your Prometheus selects by.
  labels: {}
