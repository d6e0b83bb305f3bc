# Alert rules for `stallscope watch --prometheus`. See docs/watch.md#prometheus.
# The counters move once a minute, so no window may be shorter than a few minutes.
groups:
  - name: stallscope
    rules:
      - alert: StallscopeTimeLost
        # A queue that only follows from a slowed engine is left out.
        expr: |
          (increase(stallscope_lost_seconds_total[5m]) - increase(stallscope_symptom_seconds_total[5m]))
            / ignoring (cause) group_left increase(stallscope_request_seconds_total[5m]) >= 0.1
          and ignoring (cause) increase(stallscope_busy_seconds_total[5m]) >= 10
          and ignoring (cause) stallscope_mixed_replicas == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of request time goes to {{ $labels.cause }}"
          description: >-
            Run `stallscope report RUN` at {{ $labels.instance }} for the evidence, the fix and its
            predicted gain.

      - alert: StallscopeTimeUnexplained
        expr: |
          increase(stallscope_budget_seconds_total{state=~"unexplained|stolen|own-threads"}[5m])
            / ignoring (state) group_left increase(stallscope_request_seconds_total[5m]) >= 0.1
          and ignoring (state) increase(stallscope_busy_seconds_total[5m]) >= 10
          and ignoring (state) stallscope_mixed_replicas == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of request time is {{ $labels.state }}"
          description: >-
            The engine loses time that no cause accounts for. `stallscope report RUN` at
            {{ $labels.instance }} lists its stalls, and the signals that were not seen.

      - alert: StallscopeServerDown
        expr: stallscope_server_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The server that {{ $labels.instance }} watches does not answer
          description: It is stopped, gone, or still loading its model.

      - alert: StallscopeFiguresStale
        expr: stallscope_figures_age_seconds > 180 and stallscope_server_up == 1
        # After a restart of the server, the first segment takes a minute.
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: The figures of {{ $labels.instance }} are {{ $value | humanizeDuration }} old
          description: Its segments are not being analysed, so the other alerts cannot fire.

      - alert: StallscopeMixedReplicas
        expr: stallscope_mixed_replicas == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} reads the metrics of several replicas in turn"
          description: Its figures are wrong. Name one replica with --metrics.

      - alert: StallscopeWatchDown
        expr: up == 0 and on (job, instance) last_over_time(stallscope_server_up[1d])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The watch at {{ $labels.instance }} cannot be scraped
          description: Nothing is known of its server meanwhile.
