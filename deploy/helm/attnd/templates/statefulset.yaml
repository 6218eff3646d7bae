{{- include "attnd.checks" . -}}
{{- $cacheFile := .Values.cacheFile | default dict -}}
{{- $fileSeconds := ternary ($cacheFile.seconds | default 600 | int) 0 (not (empty $cacheFile.size)) -}}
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
      # attnd leaves at most 3 s after the drain, unless it is still saving.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 $fileSeconds }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        {{- if $cacheFile.size }}
        # Otherwise each mount would let the group read the saved cache.
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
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
            failureThreshold: {{ add 150 (div (add1 $fileSeconds) 2) }}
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
      {{- $files := include "attnd.files" . | trim }}
      {{- if or $files $cacheFile.size }}
          volumeMounts:
          {{- if $files }}
            - {name: files, mountPath: /etc/attnd, readOnly: true}
          {{- end }}
          {{- if $cacheFile.size }}
            - {name: cache, mountPath: /var/lib/attnd}
          {{- end }}
      {{- end }}
      {{- with $files }}
      volumes:
        - name: files
          projected:
            defaultMode: 288 # 0440
            sources: {{- nindent 14 . }}
      {{- end }}
  {{- if $cacheFile.size }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $cacheFile.size }}}}
        {{- with $cacheFile.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
