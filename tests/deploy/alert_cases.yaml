# For `promtool test rules`: the alerts whose arithmetic could be wrong without anyone noticing.
rule_files: [../../deploy/compose/observability/alerts.yaml]

tests:
  - name: a cluster with no proxy left is not ready
    alert_rule_test:
      - eval_time: 2m
        alertname: MusterNotReady
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No proxy can serve. `muster status` says why. }

  - name: clients' own mistakes are not failures, but a full queue is
    interval: 1m
    input_series:
      - { series: 'muster_proxy_requests_total{status="200"}', values: 0+50x30 }
      - { series: 'muster_proxy_requests_total{status="400"}', values: 0+25x30 }
      - { series: 'muster_proxy_requests_total{status="429"}', values: 0x10 25+25x19 }
    alert_rule_test:
      - { eval_time: 10m, alertname: MusterRequestsFailing, exp_alerts: [] }
      - eval_time: 25m
        alertname: MusterRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: 25% of requests fail or are turned away. }

  - name: each target is judged by itself
    interval: 1m
    input_series:
      - { series: 'muster_proxy_target_met_total{model="m",target="ttft"}', values: 0+95x30 }
      - { series: 'muster_proxy_target_missed_total{model="m",target="ttft"}', values: 0+5x30 }
      - { series: 'muster_proxy_target_met_total{model="m",target="itl"}', values: 0+75x30 }
      - { series: 'muster_proxy_target_missed_total{model="m",target="itl"}', values: 0+25x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: MusterTargetMissed
        exp_alerts:
          - exp_labels: { severity: warning, model: m, target: itl }
            exp_annotations: { summary: 25% of the answers of m miss the itl target. }

  - name: predictions are judged only where engines report
    interval: 1m
    input_series:
      - { series: 'muster_proxy_compared_prompt_tokens_total{model="lost"}', values: 0+100x30 }
      - { series: 'muster_proxy_compared_predicted_tokens_total{model="lost"}', values: 0+80x30 }
      - { series: 'muster_proxy_reported_cached_tokens_total{model="lost"}', values: 0+30x30 }
      - { series: 'muster_proxy_compared_prompt_tokens_total{model="mute"}', values: 0x30 }
      - { series: 'muster_proxy_compared_predicted_tokens_total{model="mute"}', values: 0x30 }
      - { series: 'muster_proxy_reported_cached_tokens_total{model="mute"}', values: 0x30 }
    alert_rule_test:
      - eval_time: 25m
        alertname: MusterCachePredictionsWrong
        exp_alerts:
          - exp_labels: { severity: warning, model: lost }
            exp_annotations:
              summary: >-
                Predicted and reported hit rates of lost are 50% apart.
                Check the tokenizer and the cache feeds.

  - name: a full store is one alert however many see it, and a short failure is none
    interval: 1m
    input_series:
      - { series: 'muster_monitor_store_writes_failing{instance="m",reason="full"}', values: 0x9 1x10 }
      - { series: 'muster_proxy_store_writes_failing{instance="p",reason="full"}', values: 0x9 1x10 }
      - { series: 'muster_proxy_store_writes_failing{instance="p",reason="unavailable"}', values: 0 1 0x18 }
    alert_rule_test:
      - { eval_time: 2m, alertname: MusterStoreWritesFailing, exp_alerts: [] }
      - eval_time: 15m
        alertname: MusterStoreWritesFailing
        exp_alerts:
          - exp_labels: { severity: critical, reason: full }
            exp_annotations:
              summary: >-
                Writes to the store fail (full), so nobody can join or be drained.
                `muster status` has what the store says.
