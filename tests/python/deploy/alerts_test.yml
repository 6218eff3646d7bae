# For `promtool test rules`: each alert fires when it should, and none on the instance "good".
rule_files: [../../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="attnd", instance="good"}', values: 1x20}
      - {series: 'up{job="attnd", instance="bad"}', values: 0x20}
      - {series: 'attnd_commands_total{instance="good"}', values: 0+5x20}
      - {series: 'attnd_commands_total{instance="bad"}', values: 0+5x10 0+5x10}
      - {series: 'attnd_pages{instance="good"}', values: 100x20}
      - {series: 'attnd_pages{instance="bad"}', values: 100x20}
      - {series: 'attnd_pages_in_use{instance="good"}', values: 95x20}
      - {series: 'attnd_pages_in_use{instance="bad"}', values: 96x20}
      - {series: 'attnd_refusals_total{instance="good", reason="bad-position"}', values: 0+1x20}
      - {series: 'attnd_refusals_total{instance="bad", reason="no-pages"}', values: 0+1x20}
      - {series: 'attnd_drops_total{instance="good", cause="abandoned-call"}', values: 0+1x20}
      - {series: 'attnd_drops_total{instance="bad", cause="unread-reply"}', values: 0+1x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="good", le="0.02"}', values: 0+100x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="good", le="0.05"}', values: 0+100x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="bad", le="0.02"}', values: 0+90x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="bad", le="0.05"}', values: 0+100x20}
      - {series: 'attnd_step_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 6}]

  - interval: 1m
    input_series:
      - {series: 'up{job="attnd", instance="good"}', values: 1x30 stale}
      - {series: 'up{job="attnd", instance="replaced", uid="1"}', values: 1x5 stale}
      - {series: 'up{job="attnd", instance="replaced", uid="2"}', values: _x8 1x22 stale}
      - {series: 'up{job="attnd", instance="gone"}', values: 1x5 stale}
      - {series: 'up{job="other", instance="gone"}', values: 1x120}
    promql_expr_test:
      - expr: count by (alertname, instance) (max_over_time(ALERTS{alertstate="firing"}[30m]))
        eval_time: 30m
        exp_samples: [{labels: '{alertname="AttndAbsent", instance="gone"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 120m
        exp_samples: [{labels: '{alertname="AttndAllAbsent"}', value: 1}]
