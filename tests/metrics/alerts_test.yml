rule_files: [../../examples/alerts.yml]
tests:
  # The job "bad" triggers every alert. The job "good" has traffic and triggers none.
  - interval: 30s
    input_series:
      - { series: 'ratelimit_store_outage{job="bad"}', values: 1+0x40 }
      - { series: 'ratelimit_requests_total{job="bad"}', values: 0+600x40 }
      - { series: 'ratelimit_decisions_total{job="bad",rule="a",outcome="refused",cause="rate"}', values: 0+300x40 }
      - { series: 'ratelimit_decisions_total{job="bad",rule="a",outcome="admitted",cause="none"}', values: 0+300x40 }
      - { series: 'ratelimit_decisions_total{job="bad",rule="b",outcome="admitted",cause="shadow"}', values: 0+60x40 }
      - { series: 'ratelimit_store_latency_seconds_bucket{job="bad",le="0.025"}', values: 0+500x40 }
      - { series: 'ratelimit_store_latency_seconds_bucket{job="bad",le="0.1"}', values: 0+600x40 }
      - { series: 'ratelimit_store_latency_seconds_bucket{job="bad",le="+Inf"}', values: 0+600x40 }
      - { series: 'ratelimit_queue_delay_seconds_bucket{job="bad",rule="a",le="5.0"}', values: 0+1x40 }
      - { series: 'ratelimit_queue_delay_seconds_bucket{job="bad",rule="a",le="10.0"}', values: 0+9x40 }
      - { series: 'ratelimit_queue_delay_seconds_bucket{job="bad",rule="a",le="+Inf"}', values: 0+9x40 }
      - { series: 'ratelimit_store_outage{job="good"}', values: 0+0x40 }
      - { series: 'ratelimit_requests_total{job="good"}', values: 0+6000x40 }
      - { series: 'ratelimit_decisions_total{job="good",rule="a",outcome="refused",cause="rate"}', values: 0+60x40 }
      - { series: 'ratelimit_decisions_total{job="good",rule="a",outcome="admitted",cause="none"}', values: 0+5938x40 }
      - { series: 'ratelimit_decisions_total{job="good",rule="rare",outcome="refused",cause="ban"}', values: 0+2x40 }
      - { series: 'ratelimit_store_latency_seconds_bucket{job="good",le="0.025"}', values: 0+6000x40 }
      - { series: 'ratelimit_store_latency_seconds_bucket{job="good",le="+Inf"}', values: 0+6000x40 }
    promql_expr_test:
      - expr: count by (job, alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - { labels: '{job="bad",alertname="RateLimitStoreDown"}', value: 1 }
          - { labels: '{job="bad",alertname="RateLimitRefusingMany"}', value: 1 }
          - { labels: '{job="bad",alertname="RateLimitShadowWouldRefuse"}', value: 1 }
          - { labels: '{job="bad",alertname="RateLimitStoreSlow"}', value: 1 }
          - { labels: '{job="bad",alertname="RateLimitQueueSlow"}', value: 1 }
