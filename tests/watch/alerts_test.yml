# For `promtool test rules`: when the alerts fire, with counters that move once a minute.
rule_files:
  - ../../deploy/alerts.yml
evaluation_interval: 1m
tests:
  - name: a loss fires once it has lasted, and ends after it
    interval: 1m
    input_series:
      - {series: 'stallscope_request_seconds_total{instance="a"}', values: 600+60x30}
      - {series: 'stallscope_busy_seconds_total{instance="a"}', values: 600+60x30}
      - {series: 'stallscope_mixed_replicas{instance="a"}', values: 0+0x30}
      - {series: 'stallscope_symptom_seconds_total{instance="a",cause="gc-pause"}', values: 0+0x30}
      - series: 'stallscope_lost_seconds_total{instance="a",cause="gc-pause"}'
        values: 100+0x9 145+45x5 370+0x14
      - series: 'stallscope_budget_seconds_total{instance="a",state="unexplained"}'
        values: 100+0x24 145+45x5
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 11m, exp_samples: []}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 22m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples: [{labels: '{alertname="StallscopeTimeUnexplained"}', value: 1}]
    alert_rule_test:
      - alertname: StallscopeTimeLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: gc-pause}
            exp_annotations:
              summary: 75% of request time goes to gc-pause
              description: >-
                Run `stallscope report RUN` at a for the evidence, the fix and its predicted gain.

  - name: each way of knowing nothing has its own alert, and a restart has none
    interval: 1m
    input_series:
      - {series: 'stallscope_server_up{instance="down"}', values: 0+0x10}
      - {series: 'stallscope_figures_age_seconds{instance="down"}', values: 0+60x10}
      - {series: 'stallscope_server_up{instance="stuck"}', values: 1+0x10}
      - {series: 'stallscope_figures_age_seconds{instance="stuck"}', values: 0+60x10}
      - {series: 'stallscope_server_up{instance="back"}', values: 1+0x4 0+0x3 1 1}
      - {series: 'stallscope_figures_age_seconds{instance="back"}', values: 30+0x4 60+60x5}
      - {series: 'stallscope_server_up{instance="killed"}', values: 1 1 stale}
      - {series: 'up{instance="killed"}', values: 1 1 0+0x8}
      - {series: 'up{instance="not-ours"}', values: 0+0x10}
      - {series: 'stallscope_mixed_replicas{instance="mixed"}', values: 1+0x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="StallscopeServerDown",instance="down"}', value: 1}
          - {labels: '{alertname="StallscopeFiguresStale",instance="stuck"}', value: 1}
          - {labels: '{alertname="StallscopeWatchDown",instance="killed"}', value: 1}
          - {labels: '{alertname="StallscopeMixedReplicas",instance="mixed"}', value: 1}
