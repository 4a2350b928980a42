# Run with: promtool test rules deploy/alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: one violation alerts at once, and the alert ends a quarter of an hour later
    interval: 1m
    input_series:
      - series: 'kvcanary_violations_total{instance="a", worker="rank 0", reason="KV_CHANGED"}'
        values: 0x29 1x60
      - series: 'kvcanary_violations_total{instance="a", worker="rank 0", reason="FREED"}'
        values: 0x90
    alert_rule_test:
      - eval_time: 29m
        alertname: KVCacheCorrupted
        exp_alerts: []
      - eval_time: 30m
        alertname: KVCacheCorrupted
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, worker: rank 0, reason: KV_CHANGED}
            exp_annotations:
              summary: "a has found KV_CHANGED in its KV cache"
              description: "Answers may be wrong. Search the log of rank 0 for 'kv-canary: incident'."
      - eval_time: 46m
        alertname: KVCacheCorrupted
        exp_alerts: []

  - name: a violation before the first scrape alerts, though the server then dies
    interval: 1m
    input_series:
      - series: 'kvcanary_violations_total{instance="a", worker="rank 0", reason="KV_CHANGED"}'
        values: _x10 1 stale
    alert_rule_test:
      - eval_time: 10m
        alertname: KVCacheCorrupted
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, worker: rank 0, reason: KV_CHANGED}
            exp_annotations:
              summary: "a has found KV_CHANGED in its KV cache"
              description: "Answers may be wrong. Search the log of rank 0 for 'kv-canary: incident'."
      - eval_time: 20m
        alertname: KVCacheCorrupted
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, worker: rank 0, reason: KV_CHANGED}
            exp_annotations:
              summary: "a has found KV_CHANGED in its KV cache"
              description: "Answers may be wrong. Search the log of rank 0 for 'kv-canary: incident'."

  - name: a violation during twenty minutes of failed scrapes alerts afterwards
    interval: 1m
    input_series:
      - series: 'kvcanary_violations_total{instance="a", worker="rank 0", reason="KV_CHANGED"}'
        values: 0x30 stale _x19 5x40
    alert_rule_test:
      - eval_time: 53m
        alertname: KVCacheCorrupted
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, worker: rank 0, reason: KV_CHANGED}
            exp_annotations:
              summary: "a has found KV_CHANGED in its KV cache"
              description: "Answers may be wrong. Search the log of rank 0 for 'kv-canary: incident'."

  - name: an old violation does not alert again after failed scrapes
    interval: 1m
    input_series:
      - series: 'kvcanary_violations_total{instance="a", worker="rank 0", reason="KV_CHANGED"}'
        values: 1x60 stale _x9 1x40
    alert_rule_test:
      - eval_time: 72m
        alertname: KVCacheCorrupted
        exp_alerts: []
      - eval_time: 80m
        alertname: KVCacheCorrupted
        exp_alerts: []

  - name: checks that stop
    interval: 1m
    input_series:
      - series: 'kvcanary_guarded{instance="a", worker="rank 0"}'
        values: 1x4 0x10
      - series: 'kvcanary_guarded{instance="b", worker="rank 0"}'
        values: 1x15
    alert_rule_test:
      - eval_time: 6m
        alertname: KVCanaryNotGuarding
        exp_alerts: []
      - eval_time: 8m
        alertname: KVCanaryNotGuarding
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: rank 0}
            exp_annotations:
              summary: "a has a worker whose checks have stopped"
              description: "Search the log of rank 0 for 'NOT GUARDED'."

  - name: servers of either engine with no kvcanary
    interval: 1m
    input_series:
      - series: 'vllm:num_requests_running{instance="a"}'
        values: 0x20
      - series: 'sglang:num_running_reqs{instance="b"}'
        values: 0x20
      - series: 'vllm:num_requests_running{instance="c"}'
        values: 0x20
      - series: 'kvcanary_guarded{instance="c", worker="rank 0"}'
        values: 1x20
    alert_rule_test:
      - eval_time: 9m
        alertname: KVCanaryMissing
        exp_alerts: []
      - eval_time: 11m
        alertname: KVCanaryMissing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a serves with no kvcanary"
              description: "Check that KVCANARY is set, and run 'kvcanary doctor' in the server's environment."
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: "b serves with no kvcanary"
              description: "Check that KVCANARY is set, and run 'kvcanary doctor' in the server's environment."

  - name: steps that stand still under load, and not in a server that is idle or checked
    interval: 1m
    input_series:
      - series: 'vllm:generation_tokens_total{instance="a"}'
        values: 0+100x30
      - series: 'kvcanary_steps_total{instance="a", worker="rank 0"}'
        values: 7x30
      - series: 'sglang:generation_tokens_total{instance="b"}'
        values: 0+100x30
      - series: 'kvcanary_steps_total{instance="b", worker="rank 0"}'
        values: 7x30
      - series: 'vllm:generation_tokens_total{instance="idle"}'
        values: 100x30
      - series: 'kvcanary_steps_total{instance="idle", worker="rank 0"}'
        values: 7x30
      - series: 'vllm:generation_tokens_total{instance="checked"}'
        values: 0+100x30
      - series: 'kvcanary_steps_total{instance="checked", worker="rank 0"}'
        values: 0+9x30
    alert_rule_test:
      - eval_time: 20m
        alertname: KVCanaryStalled
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a generates tokens, but kvcanary counts no step"
              description: "Its workers may be unable to write their status. Look for a full temporary folder."
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: "b generates tokens, but kvcanary counts no step"
              description: "Its workers may be unable to write their status. Look for a full temporary folder."

  - name: many skipped entries, and not a few
    interval: 1m
    input_series:
      - series: 'kvcanary_entries_verified_total{instance="a", worker="rank 0"}'
        values: 0+1000x60
      - series: 'kvcanary_entries_skipped_total{instance="a", worker="rank 0"}'
        values: 0+200x60
      - series: 'kvcanary_entries_verified_total{instance="b", worker="rank 0"}'
        values: 0+1000x60
      - series: 'kvcanary_entries_skipped_total{instance="b", worker="rank 0"}'
        values: 0+20x60
    alert_rule_test:
      - eval_time: 50m
        alertname: KVCanarySkippingEntries
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: rank 0}
            exp_annotations:
              summary: "a reads more prefix entries in a step than kvcanary checks"
              description: "Many requests share long prefixes. A fault in one may be found some steps late."

  - name: a queue of reruns that is stuck, and not one that moves or is empty
    interval: 1m
    input_series:
      - series: 'kvcanary_recomputations_pending{instance="a", worker="rank 0"}'
        values: 3x60
      - series: 'kvcanary_requests_recomputed_total{instance="a", worker="rank 0"}'
        values: 5x60
      - series: 'kvcanary_recomputations_pending{instance="b", worker="rank 0"}'
        values: 3x60
      - series: 'kvcanary_requests_recomputed_total{instance="b", worker="rank 0"}'
        values: 5+1x60
      - series: 'kvcanary_recomputations_pending{instance="c", worker="rank 0"}'
        values: 0x60
      - series: 'kvcanary_requests_recomputed_total{instance="c", worker="rank 0"}'
        values: 5x60
    alert_rule_test:
      - eval_time: 50m
        alertname: KVCanaryNotRecomputing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: rank 0}
            exp_annotations:
              summary: "a has requests that wait to be recomputed, and recomputes none"
              description: "The pool may never have room for a rerun. Until it has, only the exact checks run."

  - name: the first suspect that was not cleared, and not an old one or another cause
    interval: 1m
    input_series:
      - series: 'kvcanary_requests_passed_over_total{instance="a", worker="rank 0", cause="that differed, and could not be run again"}'
        values: _x45 1x15
      - series: 'kvcanary_requests_passed_over_total{instance="b", worker="rank 0", cause="that differed, and could not be run again"}'
        values: 1x60
      - series: 'kvcanary_requests_passed_over_total{instance="c", worker="rank 0", cause="beyond the share"}'
        values: 1+1x60
    alert_rule_test:
      - eval_time: 50m
        alertname: KVCanarySuspectsNotCleared
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: rank 0, cause: "that differed, and could not be run again"}
            exp_annotations:
              summary: "a has served requests that differed, and could not be run again"
              description: "Their answers may be wrong: kvcanary could not tell a fault from rounding."

  - name: arrivals that are mostly unverified, and not a server with few such or with no arrivals
    interval: 1m
    input_series:
      - series: 'kvcanary_tokens_arrived_total{instance="a", worker="rank 0"}'
        values: 0+100x90
      - series: 'kvcanary_tokens_unverified_total{instance="a", worker="rank 0"}'
        values: 0+90x90
      - series: 'kvcanary_tokens_arrived_total{instance="b", worker="rank 0"}'
        values: 0+100x90
      - series: 'kvcanary_tokens_unverified_total{instance="b", worker="rank 0"}'
        values: 0+10x90
      - series: 'kvcanary_tokens_arrived_total{instance="c", worker="rank 0"}'
        values: 0x90
      - series: 'kvcanary_tokens_unverified_total{instance="c", worker="rank 0"}'
        values: 0x90
    alert_rule_test:
      - eval_time: 80m
        alertname: KVCanaryArrivalsUnverified
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, worker: rank 0}
            exp_annotations:
              summary: "a takes most KV from stores and other engines on trust"
              description: "It lacks the receipts of those who wrote that KV. Give every engine the option 'receipts'."
