# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays away fires, and a restart does not
    interval: 1m
    input_series:
      - {series: 'up{job="rangefetch", instance="dead"}', values: 1 0 0 0}
      - {series: 'up{job="rangefetch", instance="restarted"}', values: 1 1 1 0}
      - {series: 'up{job="other", instance="other"}', values: 0 0 0 0}
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="RangefetchDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="dead"}', value: 1}]

  - name: a long wait fires, and says how long it is and for which origin
    interval: 1m
    input_series:
      - {series: 'rangefetch_origin_longest_wait_seconds{instance="stalled", origin="s3://down"}', values: 0 30 90}
      - {series: 'rangefetch_origin_longest_wait_seconds{instance="stalled", origin="s3://busy"}', values: 5 9 4}
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RangefetchReadersStalled"}', eval_time: 1m, exp_samples: []}
    alert_rule_test:
      - alertname: RangefetchReadersStalled
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: stalled, origin: "s3://down", severity: critical}
            exp_annotations:
              summary: A reader on stalled has waited 1m 30s for s3://down.
              action: Run rangefetch status for who waits and the origin's last reply. Restore the origin or renew the credentials before --deadline passes. Waiting reads then go on, so do not restart the run.

  - name: one read given up fires and then clears, and probes for absent files do not
    interval: 1m
    input_series:
      - {series: 'rangefetch_read_failures_total{error="Unavailable"}', values: 0 0 1x10}
      - {series: 'rangefetch_read_failures_total{error="NotFound"}', values: 0+9x12}
    promql_expr_test:
      - expr: sum by (error) (ALERTS{alertname="RangefetchReadsFailing", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{error="Unavailable"}', value: 1}]
      - {expr: 'ALERTS{alertname="RangefetchReadsFailing"}', eval_time: 10m, exp_samples: []}

  - name: an origin that fails a fifth of its requests fires, and one with a few failures does not
    interval: 1m
    input_series:
      - {series: 'rangefetch_origin_requests_total{origin="bad"}', values: 0+100x15}
      - {series: 'rangefetch_origin_failures_total{origin="bad", reason="timeout"}', values: 0+20x15}
      - {series: 'rangefetch_origin_requests_total{origin="good"}', values: 0+100x15}
      - {series: 'rangefetch_origin_failures_total{origin="good", reason="timeout"}', values: 0+1x15}
      - {series: 'rangefetch_origin_failures_total{origin="good", reason="not_found"}', values: 0+50x15}
    promql_expr_test:
      - expr: sum by (origin) (ALERTS{alertname="RangefetchOriginFailing", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{origin="bad"}', value: 1}]

  - name: new corruptions and changes fire, and old ones do not
    interval: 1m
    input_series:
      - {series: 'rangefetch_cache_corruptions_total{instance="new"}', values: 0 0 1 1}
      - {series: 'rangefetch_cache_corruptions_total{instance="old"}', values: 4 4 4 0}
      - {series: 'rangefetch_objects_changed_total{instance="new"}', values: 0 0 1 1}
      - {series: 'rangefetch_objects_changed_total{instance="old"}', values: 4 4 4 4}
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="RangefetchCacheCorruption", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="new"}', value: 1}]
      - expr: sum by (instance) (ALERTS{alertname="RangefetchObjectChanged", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="new"}', value: 1}]

  - name: a disk under its floor or refusing writes fires, and a cache resting at the floor does not
    interval: 1m
    input_series:
      - {series: 'rangefetch_disk_free_bytes{instance="low"}', values: 10x8}
      - {series: 'rangefetch_disk_min_free_bytes{instance="low"}', values: 100x8}
      - {series: 'rangefetch_disk_free_bytes{instance="resting"}', values: 99x8}
      - {series: 'rangefetch_disk_min_free_bytes{instance="resting"}', values: 100x8}
      - {series: 'rangefetch_cache_state{instance="resting", state="full"}', values: 0x8}
      - {series: 'rangefetch_disk_free_bytes{instance="quota"}', values: 900x8}
      - {series: 'rangefetch_disk_min_free_bytes{instance="quota"}', values: 100x8}
      - {series: 'rangefetch_cache_state{instance="quota", state="full"}', values: 1x8}
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="RangefetchLowDisk", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{instance="low"}', value: 1}, {labels: '{instance="quota"}', value: 1}]

  - name: a disk that stays sick fires, and one that recovers does not
    interval: 1m
    input_series:
      - {series: 'rangefetch_cache_state{instance="sick", state="sick"}', values: 1x8}
      - {series: 'rangefetch_cache_state{instance="blip", state="sick"}', values: 1 1 0 0 0 1 1}
      - {series: 'rangefetch_cache_state{instance="well", state="ok"}', values: 1x8}
    promql_expr_test:
      - expr: sum by (instance) (ALERTS{alertname="RangefetchCacheUnusable", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{instance="sick"}', value: 1}]
