# Example Prometheus rules. Set each `for` above the time that your largest warm takes.
groups:
  - name: prefetchd
    rules:
      - alert: PrefetchdDown
        expr: up{job="prefetchd"} == 0
        for: 5m
        annotations:
          summary: "prefetchd on {{ $labels.instance }} does not answer"
      - alert: PrefetchdTableStuck
        expr: prefetchd_state{state=~"failed|stalled|over_budget|waiting"} == 1
        for: 10m
        annotations:
          summary: "{{ $labels.path }} is {{ $labels.state }}; see prefetchd status"
      - alert: PrefetchdBehind
        expr: prefetchd_versions_behind > 0 unless ignoring(state) prefetchd_state{state="partial"} == 1
        for: 1h
        annotations:
          summary: "{{ $labels.path }} has not caught up with its commits"
      - alert: PrefetchdCacheChurn
        expr: increase(prefetchd_refetched_bytes_total[6h]) > prefetchd_cache_bytes
        annotations:
          summary: "{{ $labels.path }} keeps being evicted; enlarge the cache or lower the budget"
