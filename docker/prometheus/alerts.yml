groups:
  - name: emeritus
    rules:
      - alert: EmeritusDown
        expr: up{job="emeritus"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: EmeritusLoadFailed
        expr: increase(emeritus_load_failures_total[10m]) > 0 or (emeritus_load_failures_total > 0 and emeritus_loads_total == 0)
        labels: {severity: warning}
        annotations:
          summary: "A version of {{ $labels.model }} failed to load; GET /models gives the reason"

      - alert: EmeritusFailingRequests
        expr: >-
          sum by (model) (rate(emeritus_requests_total{status=~"5..|INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum by (model) (rate(emeritus_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} fail on the server's side"

      - alert: EmeritusOverloaded
        expr: sum by (model) (rate(emeritus_requests_total{status=~"429|RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps refusing requests for lack of room"

      - alert: EmeritusSlowQueue
        expr: histogram_quantile(0.99, sum by (model, le) (rate(emeritus_queue_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} wait over a second for a worker"
