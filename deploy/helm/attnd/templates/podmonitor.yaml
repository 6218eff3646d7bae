{{- if .Values.metrics.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $labels := dict "labels" (.Values.metrics.podMonitor.labels | default dict) }}
  {{- mergeOverwrite (include "attnd.metadata" . | fromYaml) $labels | toYaml | nindent 2 }}
spec:
  # The job is then "attnd", as deploy/monitoring/alerts.yml expects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "attnd.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        # A pod's name outlives its IP address, so AttndRestarted sees a replaced pod too.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}
