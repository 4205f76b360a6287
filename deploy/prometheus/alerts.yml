groups:
  - name: acclimate
    rules:
      - alert: AcclimateNotReady
        expr: up{job="acclimate"} == 0 or acclimate_ready == 0 or absent(up{job="acclimate"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The service is down, or its models fail on every input.

      - alert: AcclimateOverloaded
        expr: |
          sum by (instance) (rate(acclimate_requests_total{status="429"}[5m]))
            / sum by (instance) (rate(acclimate_requests_total{method="POST"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of posts are turned away. Add capacity, or slow the clients.

      - alert: AcclimateStoreFailing
        expr: acclimate_store_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Streams cannot be stored. Predictions go on, and feedback is refused.

      - alert: AcclimateDrift
        expr: increase(acclimate_drift_changes_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: The images of a stream have changed. The web page shows which.

      - alert: AcclimateHarm
        # The count also covers the streams that this scrape is not shown.
        expr: |
          acclimate_stream_status{status="harm"}
            or on (instance) acclimate_harmed_streams > 0
        labels: {severity: critical}
        annotations:
          summary: Labels show that adaptation harms a stream. It serves the model's own answers.
          description: "{{ $labels.stream }}: {{ $labels.reason }}"

      - alert: AcclimateStreamNeedsAttention
        expr: |
          acclimate_stream_status{status=~"unfamiliar|repeating"}
            or acclimate_stream_status and on (instance, replica, stream)
              acclimate_stream_differs{kind="images"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A stream's images are unfamiliar, repeat, or differ from the reference.
          description: "{{ $labels.stream }}: {{ $labels.reason }}"

      - alert: AcclimateRollbacks
        expr: |
          sum by (instance) (increase(acclimate_rollbacks_total[30m])) >= 3
            and sum by (instance) (increase(acclimate_rollbacks_total[30m]))
              > 0.2 * sum by (instance) (increase(acclimate_learner_steps_total[30m]))
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the learners' steps are undone. Lower the rate, or turn them off.
