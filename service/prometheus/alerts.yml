groups:
  - name: rangefetch
    rules:
      - alert: RangefetchDown
        expr: up{job="rangefetch"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer."
          action: "Read its log (journalctl -u rangefetch, or docker compose logs rangefetch), then start it. If rangefetch status works on the node, check --metrics-listen and the firewall."

      - alert: RangefetchReadersStalled
        expr: rangefetch_origin_longest_wait_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "A reader on {{ $labels.instance }} has waited {{ $value | humanizeDuration }} for {{ $labels.origin }}."
          action: "Run rangefetch status for who waits and the origin's last reply. Restore the origin or renew the credentials before --deadline passes. Waiting reads then go on, so do not restart the run."

      - alert: RangefetchReadsFailing
        # Loaders ask for absent files and read past the end on purpose, and ObjectChanged has its own alert.
        expr: increase(rangefetch_read_failures_total{error=~"Unavailable|Denied"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Reads on {{ $labels.instance }} end in {{ $labels.error }}."
          action: "Run rangefetch status for the URLs. Unavailable: restore the origin or raise --deadline. Denied: renew the credentials or extend --allow."

      - alert: RangefetchOriginFailing
        expr: |
          sum by (instance, origin) (rate(rangefetch_origin_failures_total{reason!="not_found"}[5m]))
            / sum by (instance, origin) (rate(rangefetch_origin_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests from {{ $labels.instance }} to {{ $labels.origin }} fail."
          action: "See the reason on the dashboard. For throttled, share fetches with --parent. Otherwise prefetch the corpus, or add a mirror and reload."

      - alert: RangefetchCacheCorruption
        expr: increase(rangefetch_cache_corruptions_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Damaged pages were found in the cache on {{ $labels.instance }}. No reader got them."
          action: "Expected after a power cut. Otherwise run rangefetch cache verify, and check dmesg and the disk."

      - alert: RangefetchLowDisk
        # A cache that fills its disk rests at the floor. Well below it, eviction has nothing left to give.
        expr: |
          rangefetch_disk_free_bytes < 0.9 * rangefetch_disk_min_free_bytes
            or rangefetch_disk_free_bytes and ignoring (state) rangefetch_cache_state{state="full"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cache's disk on {{ $labels.instance }} has {{ $value | humanize1024 }}B free, too little to cache."
          action: "Free space or inodes on that disk, move --cache-dir, or lower --min-free."

      - alert: RangefetchCacheUnusable
        expr: rangefetch_cache_state{state=~"sick|off"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cache on {{ $labels.instance }} is {{ $labels.state }}, so every read goes to the origin."
          action: "Run rangefetch status for the reason, then repair or remount the disk. No restart is needed."

      - alert: RangefetchObjectChanged
        expr: increase(rangefetch_objects_changed_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An object that {{ $labels.instance }} had read changed at its origin."
          action: "Find the URL under the log's changed event. If a run is reading it, restore it or restart the run. A pin prevents this."
