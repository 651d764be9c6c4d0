{{- define "flexor.monitored" -}}
name: flexor
namespace: {{ .Release.Namespace }}
labels:
  {{- include "flexor.selector" . | nindent 2 }}
  {{- range $name, $value := (.Values.monitoring).labels }}
  {{ $name | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}
{{- if (.Values.monitoring).serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "flexor.monitored" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "flexor.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if (.Values.monitoring).alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "flexor.monitored" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if (.Values.monitoring).dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "flexor.monitored" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  flexor.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
