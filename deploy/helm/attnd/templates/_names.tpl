{{- define "attnd.name" -}}
{{ contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) }}
{{- end }}

{{/* What follows a pod's name in its address. */}}
{{- define "attnd.domain" -}}
{{ include "attnd.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "attnd.selector" -}}
app.kubernetes.io/name: attnd
app.kubernetes.io/instance: {{ include "attnd.name" . | quote }}
{{- end }}

{{- define "attnd.labels" -}}
{{ include "attnd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "attnd.metadata" -}}
name: {{ include "attnd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "attnd.labels" . | nindent 2 }}
{{- end }}
