{{- include "attnd.checks" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "attnd.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "attnd.name" . }}
  replicas: {{ int .Values.replicas }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ .Values.updateStrategy }}
  selector:
    matchLabels: {{- include "attnd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "attnd.selector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations: {{ include "attnd.annotations" . }}
    spec:
      # attnd leaves at most 3 s after the drain.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      {{- range list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "runtimeClassName" "tolerations" "topologySpreadConstraints" }}
      {{- if get $.Values . }}
      {{- pick $.Values . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: attnd
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "attnd.args" . | nindent 12 }}
          env: {{- include "attnd.env" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: {{ int .Values.port }}}
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          resources: {{- include "attnd.resources" . | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          # The kubelet's gRPC probe has no TLS. /metrics needs no credentials, is the last thing to start, and takes
          # the engine's lock, but none of the connections, calls or turns that clients can use up.
          startupProbe:
            httpGet: {port: metrics, path: /metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {port: metrics, path: /metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          # A restart loses the cache, and attnd exits by itself if its backend stalls. So this waits five minutes.
          livenessProbe:
            httpGet: {port: metrics, path: /metrics}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
      {{- with include "attnd.files" . | trim }}
          volumeMounts:
            - {name: files, mountPath: /etc/attnd, readOnly: true}
      volumes:
        - name: files
          projected:
            defaultMode: 288 # 0440
            sources: {{- nindent 14 . }}
      {{- end }}
