{{/* What values.schema.json cannot check, or cannot explain. */}}
{{- define "attnd.checks" }}
{{- $authenticates := or .Values.token.secretName .Values.tls.clientCaSecretName }}
{{- if not .Values.image.repository }}
  {{- fail "set image.repository to where you pushed the image of deploy/docker/Dockerfile" }}
{{- end }}
{{- if not (or $authenticates .Values.allowUnauthenticated) }}
  {{- fail "say who is let in: set token.secretName, tls.clientCaSecretName or allowUnauthenticated=true" }}
{{- end }}
{{- if and $authenticates .Values.allowUnauthenticated }}
  {{- fail "allowUnauthenticated contradicts token.secretName and tls.clientCaSecretName" }}
{{- end }}
{{- if and .Values.tls.clientCaSecretName (not .Values.tls.secretName) }}
  {{- fail "tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- if eq (int .Values.port) (int .Values.metrics.port) }}
  {{- fail "port and metrics.port must differ" }}
{{- end }}
{{- if and (hasKey .Values.flags "pages") (hasKey .Values.flags "cache-size") }}
  {{- fail "set flags.pages or flags.cache-size, not both" }}
{{- end }}
{{- if and .Values.modelConfig (.Values.flags).layer }}
  {{- fail "set modelConfig or flags.layer, not both" }}
{{- end }}
{{- if and .Values.modelConfig (not (contains "{" .Values.modelConfig)) }}
  {{- fail "modelConfig must be the text of a config.json, not its path: use --set-file" }}
{{- end }}
{{- /* Kubernetes takes a longer name, and then cannot label the pods. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,51}$" (include "attnd.name" .)) }}
  {{- fail (printf "the name %s must start with a letter, and have no dot and at most 52 characters" (include "attnd.name" .)) }}
{{- end }}
{{- end }}
