# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy, busy service with an early rollback raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="acclimate", instance="a"}', values: 1 1 0 1x40}
      - {series: 'acclimate_ready{instance="a"}', values: 1x40}
      - {series: 'acclimate_store_failing{instance="a"}', values: 0 1 0x40}
      - {series: 'acclimate_requests_total{instance="a", method="POST", status="200"}', values: 0+1000x40}
      - {series: 'acclimate_requests_total{instance="a", method="POST", status="429"}', values: 0+5x40}
      - {series: 'acclimate_drift_changes_total{instance="a"}', values: 4x40}
      - {series: 'acclimate_learner_steps_total{instance="a"}', values: 0 1 2 2+10x40}
      - {series: 'acclimate_rollbacks_total{instance="a", reason="collapse"}', values: 0 1 1 1+1x40}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 35m
        exp_samples: []

  - name: down, or failing on every input
    interval: 1m
    input_series:
      - {series: 'up{job="acclimate", instance="down"}', values: 0x5}
      - {series: 'acclimate_ready{job="acclimate", instance="failing"}', values: 0x5}
    alert_rule_test:
      - alertname: AcclimateNotReady
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: acclimate, instance: down}
            exp_annotations: &not_ready
              summary: The service is down, or its models fail on every input.
          - exp_labels: {severity: critical, job: acclimate, instance: failing}
            exp_annotations: *not_ready

  - name: not scraped at all
    alert_rule_test:
      - alertname: AcclimateNotReady
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: acclimate}
            exp_annotations: *not_ready

  - name: each other fault
    interval: 1m
    input_series:
      - {series: 'acclimate_store_failing{instance="a"}', values: 0 1x30}
      - {series: 'acclimate_requests_total{instance="a", method="POST", status="200"}', values: 0+100x30}
      - {series: 'acclimate_requests_total{instance="a", method="POST", status="429"}', values: 0+5x30}
      - {series: 'acclimate_drift_changes_total{instance="a"}', values: 0x4 1x30}
      - {series: 'acclimate_learner_steps_total{instance="a"}', values: 0+2x30}
      - {series: 'acclimate_rollbacks_total{instance="a", reason="collapse"}', values: 0+1x30}
    alert_rule_test:
      - alertname: AcclimateStoreFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: Streams cannot be stored. Predictions go on, and feedback is refused.
      - alertname: AcclimateOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over 1% of posts are turned away. Add capacity, or slow the clients.
      - alertname: AcclimateDrift
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: The images of a stream have changed. The web page shows which.
      - {alertname: AcclimateDrift, eval_time: 25m, exp_alerts: []}
      - alertname: AcclimateRollbacks
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Over a fifth of the learners' steps are undone. Lower the rate, or turn them off.

  - interval: 1m
    input_series:
      - {series: 'acclimate_harmed_streams{instance="a"}', values: 1x30}
      - {series: 'acclimate_harmed_streams{instance="b"}', values: 2x30}
      - {series: 'acclimate_harmed_streams{instance="c"}', values: 0x30}
      - {series: 'acclimate_stream_status{instance="a", stream="door", status="harm", reason="H."}', values: 1x30}
      - {series: 'acclimate_stream_status{instance="a", stream="belt", status="adapting", reason="A."}', values: 1x30}
      - {series: 'acclimate_stream_differs{instance="a", stream="belt", kind="images"}', values: 1x30}
      - {series: 'acclimate_stream_status{instance="a", stream="yard", status="class_mix_changed", reason="C."}', values: 1x30}
      - {series: 'acclimate_stream_differs{instance="a", stream="yard", kind="class_mix"}', values: 1x30}
    alert_rule_test:
      - alertname: AcclimateHarm
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, stream: door, status: harm, reason: H.}
            exp_annotations:
              summary: Labels show that adaptation harms a stream. It serves the model's own answers.
              description: "door: H."
          - exp_labels: {severity: critical, instance: b}
            exp_annotations:
              summary: Labels show that adaptation harms a stream. It serves the model's own answers.
              description: ": "
      - alertname: AcclimateStreamNeedsAttention
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stream: belt, status: adapting, reason: A.}
            exp_annotations:
              summary: A stream's images are unfamiliar, repeat, or differ from the reference.
              description: "belt: A."
