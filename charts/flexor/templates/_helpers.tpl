{{- define "flexor.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | toString }}
{{- end }}

{{- define "flexor.selector" -}}
app.kubernetes.io/name: flexor
app.kubernetes.io/component: operator
{{- end }}

{{- /* Names are fixed: a cluster has one operator, and its agents must find a reinstalled one. */ -}}
{{- define "flexor.metadata" -}}
name: flexor
labels:
  {{- include "flexor.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "flexor.namespaced" -}}
{{ include "flexor.metadata" . }}
namespace: {{ .Release.Namespace }}
{{- end }}

{{- /* The rights over jobs hold in one namespace, or in all. */ -}}
{{- define "flexor.jobRole" -}}
{{ if .Values.watchNamespace }}Role{{ else }}ClusterRole{{ end }}
{{- end }}

{{- define "flexor.jobRoleMetadata" -}}
name: flexor-jobs
labels:
  {{- include "flexor.selector" . | nindent 2 }}
{{- with .Values.watchNamespace }}
namespace: {{ . | quote }}
{{- end }}
{{- end }}

{{- /* Flexor's own entries are plain names; Kubernetes' habit of `name:` maps is accepted too. */ -}}
{{- define "flexor.secretName" -}}
{{ if kindIs "map" . }}{{ .name }}{{ else }}{{ . }}{{ end }}
{{- end }}

{{- define "flexor.placement" -}}
enableServiceLinks: true
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ include "flexor.secretName" . | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "flexor.restricted" -}}
runAsNonRoot: true
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
