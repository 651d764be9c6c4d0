apiVersion: v1
kind: Pod
metadata:
  name: flexor-test
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "flexor.placement" . | nindent 2 }}
  containers:
    - name: test
      image: {{ include "flexor.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [check-operator]
      resources: {{- toYaml .Values.resources | nindent 8 }}
      securityContext:
        {{- include "flexor.restricted" . | nindent 8 }}
