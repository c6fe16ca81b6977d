groups:
  - name: Clients are affected
    rules:
      - alert: MusterNotReady
        expr: max(muster_proxy_ready) == 0 or absent(muster_proxy_ready)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No proxy can serve. `muster status` says why.

      - alert: MusterModelNotReady
        expr: max by (model) (muster_proxy_model_ready) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Model {{ $labels.model }} lacks workers.

      - alert: MusterRequestsFailing
        expr: >-
          sum(rate(muster_proxy_requests_total{status=~"5..|429"}[5m]))
          / sum(rate(muster_proxy_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or are turned away."

      - alert: MusterTargetMissed
        expr: >-
          sum by (model, target) (rate(muster_proxy_target_missed_total[5m]))
          / (sum by (model, target) (rate(muster_proxy_target_missed_total[5m]))
          + sum by (model, target) (rate(muster_proxy_target_met_total[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the answers of {{ $labels.model }} miss the
            {{ $labels.target }} target.

      - alert: MusterQueueing
        expr: >-
          histogram_quantile(0.9, sum by (le, model) (rate(muster_proxy_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A tenth of the requests for {{ $labels.model }} wait over 10 s. Add context workers.

  - name: Routing is degraded
    rules:
      - alert: MusterCachePredictionsWrong
        expr: >-
          abs(sum by (model) (rate(muster_proxy_compared_predicted_tokens_total[10m]))
          - sum by (model) (rate(muster_proxy_reported_cached_tokens_total[10m])))
          / sum by (model) (rate(muster_proxy_compared_prompt_tokens_total[10m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: >-
            Predicted and reported hit rates of {{ $labels.model }} are
            {{ $value | humanizePercentage }} apart. Check the tokenizer and the cache feeds.

      - alert: MusterCacheFeedDown
        expr: min by (worker) (muster_proxy_worker_feed_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A proxy cannot read the cache feed of {{ $labels.worker }}.

      - alert: MusterTokenizerMissing
        expr: min by (model) (muster_proxy_tokenizer_loaded) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A proxy has no tokenizer for {{ $labels.model }}, and routes by text alone.

      - alert: MusterKvEventsLost
        expr: >-
          increase(muster_agent_kv_event_gaps_total[15m]) > 2
          or increase(muster_monitor_kv_event_gaps_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps missing KV events. Enlarge the engine's event buffer."

  - name: The cluster is fragile
    rules:
      - alert: MusterWorkerAvoided
        expr: max by (worker) (muster_proxy_worker_breaker_state) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.worker }} is registered, but fails requests."

      - alert: MusterWorkersEvicted
        expr: max(increase(muster_monitor_evictions_total[15m])) > 2
        labels: { severity: warning }
        annotations:
          summary: Workers keep being evicted. The monitor's dashboard gives the reasons.

      - alert: MusterEngineDown
        expr: muster_agent_engine_up == 0
        for: 15m # A large model takes minutes to load.
        labels: { severity: warning }
        annotations:
          summary: The engine beside {{ $labels.instance }} is not up.

      - alert: MusterStoreUnreachable
        expr: >-
          muster_proxy_store_stale_seconds > 30
          or muster_agent_store_stale_seconds > 30
          or muster_monitor_store_stale_seconds > 30
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has lost etcd, and works from its last view."

      - alert: MusterStoreWritesFailing
        expr: >-
          max by (reason) (muster_monitor_store_writes_failing > 0
          or muster_proxy_store_writes_failing > 0
          or muster_agent_store_writes_failing > 0)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: >-
            Writes to the store fail ({{ $labels.reason }}), so nobody can join or be drained.
            `muster status` has what the store says.

      - alert: MusterMonitorCutOff
        expr: muster_monitor_unreachable_workers > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $value }} workers. Check its network."

      - alert: MusterNoLeader
        expr: max(muster_monitor_leader) == 0 or absent(muster_monitor_leader)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: No monitor leads, so workers that hang are not evicted.
