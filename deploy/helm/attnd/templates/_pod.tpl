{{- define "attnd.args" -}}
- --listen=[::]:{{ int .Values.port }}
- --metrics-listen=[::]:{{ int .Values.metrics.port }}
- --backend={{ .Values.backend }}
- --drain-timeout={{ int .Values.drainSeconds }}s
{{- if (.Values.cacheFile).size }}
- --cache-file=/var/lib/attnd/cache
{{- end }}
{{- if .Values.modelConfig }}
- --model=/etc/attnd/config.json
{{- end }}
{{- if .Values.token.secretName }}
- --token-file=/etc/attnd/token
{{- end }}
{{- if .Values.tls.secretName }}
- --tls-cert=/etc/attnd/tls.crt
- --tls-key=/etc/attnd/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecretName }}
- --tls-client-ca=/etc/attnd/client-ca.crt
{{- end }}
{{- if .Values.allowUnauthenticated }}
- --allow-unauthenticated
{{- end }}
{{- range (.Values.flags).layer }}
- {{ printf "--layer=%s" . | quote }}
{{- end }}
{{- range $flag, $value := omit (.Values.flags | default dict) "layer" }}
  {{- /* YAML reads on and off as booleans, and Helm would print a million as 1e+06. */}}
  {{- if kindIs "bool" $value }}
    {{- $value = ternary "on" "off" $value }}
  {{- else if kindIs "float64" $value }}
    {{- $value = int64 $value }}
  {{- end }}
- {{ printf "--%s=%v" $flag $value | quote }}
{{- end }}
{{- end }}

{{/* So that `kubectl exec POD -- attnctl` needs no flags. */}}
{{- define "attnd.env" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: ATTND_ADDRESS
  value: $(POD_NAME).{{ include "attnd.domain" . }}:{{ int .Values.port }}
{{- if .Values.token.secretName }}
- {name: ATTND_TOKEN_FILE, value: /etc/attnd/token}
{{- end }}
{{- if .Values.tls.secretName }}
- {name: ATTND_TLS_CA, value: /etc/attnd/ca.crt}
{{- end }}
{{- if .Values.tls.clientCaSecretName }}
- {name: ATTND_TLS_CERT, value: /etc/attnd/tls.crt}
- {name: ATTND_TLS_KEY, value: /etc/attnd/tls.key}
{{- end }}
{{- end }}

{{/* The sources of /etc/attnd. */}}
{{- define "attnd.files" }}
{{- if .Values.modelConfig }}
- downwardAPI:
    items: [{path: config.json, fieldRef: {fieldPath: "metadata.annotations['attnd/model-config']"}}]
{{- end }}
{{- with .Values.token.secretName }}
- secret: {name: {{ quote . }}, items: [{key: token, path: token}]}
{{- end }}
{{- with .Values.tls.secretName }}
- secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
- secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}], optional: true}
{{- end }}
{{- with .Values.tls.clientCaSecretName }}
- secret: {name: {{ quote . }}, items: [{key: ca.crt, path: client-ca.crt}]}
{{- end }}
{{- end }}

{{- define "attnd.resources" }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq .Values.backend "cuda" }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{- define "attnd.annotations" }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if .Values.metrics.scrapeAnnotations }}
  {{- $_ := set $annotations "prometheus.io/scrape" "true" }}
  {{- $_ := set $annotations "prometheus.io/port" (toString (int .Values.metrics.port)) }}
{{- end }}
{{- /* Not a ConfigMap, which an upgrade would change under the pods that it has not replaced. */}}
{{- with .Values.modelConfig }}
  {{- $_ := set $annotations "attnd/model-config" . }}
{{- end }}
{{- toJson $annotations }}
{{- end }}
