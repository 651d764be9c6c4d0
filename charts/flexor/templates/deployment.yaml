apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "flexor.namespaced" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "flexor.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "flexor.selector" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: flexor
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- include "flexor.placement" . | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "flexor.selector" . | nindent 20 }}
      containers:
        - name: operator
          image: {{ include "flexor.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --service=flexor
            - --agent-image={{ include "flexor.image" . }}
            - --agent-pull-policy={{ .Values.image.pullPolicy }}
            - --bad-nodes-percent={{ .Values.badNodes.maxPercent }}
            - --forgive-nodes-after={{ .Values.badNodes.forgiveAfter }}
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- if .Values.networkPolicy.enabled }}
            - --network-policies
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - --agent-pull-secret={{ include "flexor.secretName" . }}
            {{- end }}
          env:
            - {name: FLEXOR_LOG, value: {{ .Values.logLevel | quote }}}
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
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "flexor.restricted" . | nindent 12 }}
