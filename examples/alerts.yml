# Prometheus alert rules for ratelimit_asgi. Add this file to `rule_files`, and tune the thresholds.
groups:
  - name: ratelimit
    rules:
      - alert: RateLimitStoreDown
        expr: ratelimit_store_outage > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store, so on_outage applies."

      - alert: RateLimitRefusingMany
        # The second condition suppresses the alert when traffic is low.
        expr: |
          sum by (job, rule) (rate(ratelimit_decisions_total{outcome="refused"}[2m]))
            / sum by (job, rule) (rate(ratelimit_decisions_total[2m])) > 0.1
          and sum by (job, rule) (rate(ratelimit_decisions_total{outcome="refused"}[2m])) > 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.rule }} refuses {{ $value | humanizePercentage }} of its requests."

      - alert: RateLimitShadowWouldRefuse
        expr: |
          sum by (job) (rate(ratelimit_decisions_total{cause="shadow"}[10m]))
            / sum by (job) (rate(ratelimit_requests_total[10m])) > 0.01
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Shadow rules would refuse {{ $value | humanizePercentage }} of requests."

      - alert: RateLimitStoreSlow
        expr: |
          histogram_quantile(
            0.99, sum by (job, le) (rate(ratelimit_store_latency_seconds_bucket[5m]))
          ) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The 99th percentile of store latency exceeds 50 ms."

      - alert: RateLimitQueueSlow
        expr: |
          histogram_quantile(
            0.9, sum by (job, rule, le) (rate(ratelimit_queue_delay_seconds_bucket[5m]))
          ) > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The 90th percentile of queue delay exceeds 5 s for {{ $labels.rule }}."
