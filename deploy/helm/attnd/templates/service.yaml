apiVersion: v1
kind: Service
metadata: {{- include "attnd.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A client needs the one pod that holds its sequences, so hiding that pod's name helps nobody.
  publishNotReadyAddresses: true
  selector: {{- include "attnd.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ int .Values.port }}, targetPort: grpc}
    - {name: metrics, port: {{ int .Values.metrics.port }}, targetPort: metrics}
