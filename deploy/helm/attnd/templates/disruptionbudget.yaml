apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "attnd.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ int .Values.disruptionBudget.maxUnavailable }}
  # A pod that keeps failing has no cache to protect.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "attnd.selector" . | nindent 6 }}
