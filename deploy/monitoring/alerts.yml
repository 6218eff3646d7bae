# Prometheus rules for daemons that are scraped as the job "attnd". docs/operations.md says what to do about each.
groups:
  - name: attnd
    rules:
      - alert: AttndDown
        expr: up{job="attnd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "attnd on {{ $labels.instance }} does not answer"

      # A target that has left service discovery has no `up` at all, so AttndDown does not see it.
      - alert: AttndAbsent
        expr: group by (namespace, instance) (max_over_time(up{job="attnd"}[1h])) unless on (namespace, instance) up{job="attnd"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "attnd on {{ $labels.instance }} is no longer among Prometheus's targets"

      - alert: AttndAllAbsent
        expr: absent(up{job="attnd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus has no target in the job attnd"

      - alert: AttndRestarted
        expr: resets(attnd_commands_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} has restarted, and lost its cache unless it had saved it"

      - alert: AttndCacheNearlyFull
        expr: attnd_pages_in_use / attnd_pages > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its pages in use"

      - alert: AttndRefusing
        expr: rate(attnd_refusals_total{reason=~"no-pages|no-slots|unauthenticated"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} keeps refusing calls as {{ $labels.reason }}"

      - alert: AttndDroppingClients
        expr: increase(attnd_drops_total{cause!="abandoned-call"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "attnd on {{ $labels.instance }} has dropped a client: {{ $labels.cause }}"

      - alert: AttndStepsWait
        expr: histogram_quantile(0.99, rate(attnd_step_queue_seconds_bucket[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One step in 100 waits {{ $value | humanizeDuration }} for attnd on {{ $labels.instance }}"
