# Prometheus rules for servers that kvcanary guards. List this file under `rule_files`.
# docs/alarms.md says what to do about each alert. Test a change with: promtool test rules deploy/alerts.test.yml
groups:
  - name: kvcanary
    rules:
      # Nothing increases if a violation came while scrapes failed, or before the first. The later parts are for those.
      - alert: KVCacheCorrupted
        expr: |
          increase(kvcanary_violations_total[15m]) > 0
          or
          kvcanary_violations_total > last_over_time(kvcanary_violations_total[1h] offset 15m)
          or
          (
            max_over_time(kvcanary_violations_total[15m]) > 0
            unless last_over_time(kvcanary_violations_total[1h] offset 15m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has found {{ $labels.reason }} in its KV cache"
          description: "Answers may be wrong. Search the log of {{ $labels.worker }} for 'kv-canary: incident'."

      - alert: KVCanaryNotGuarding
        expr: kvcanary_guarded == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a worker whose checks have stopped"
          description: "Search the log of {{ $labels.worker }} for 'NOT GUARDED'."

      # A server that kvcanary never reached has none of its series. If you leave some servers unguarded on purpose,
      # add a matcher here, such as job="guarded".
      - alert: KVCanaryMissing
        expr: |
          count by (job, instance) ({__name__=~"vllm:num_requests_running|sglang:num_running_reqs"})
          unless on (job, instance) kvcanary_guarded
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} serves with no kvcanary"
          description: "Check that KVCANARY is set, and run 'kvcanary doctor' in the server's environment."

      - alert: KVCanaryStalled
        expr: |
          sum by (job, instance) (rate(kvcanary_steps_total[5m])) == 0
          and on (job, instance)
          (rate(vllm:generation_tokens_total[5m]) > 0 or rate(sglang:generation_tokens_total[5m]) > 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} generates tokens, but kvcanary counts no step"
          description: "Its workers may be unable to write their status. Look for a full temporary folder."

      - alert: KVCanarySkippingEntries
        expr: rate(kvcanary_entries_skipped_total[10m]) > 0.1 * rate(kvcanary_entries_verified_total[10m])
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} reads more prefix entries in a step than kvcanary checks"
          description: "Many requests share long prefixes. A fault in one may be found some steps late."

      - alert: KVCanaryNotRecomputing
        expr: kvcanary_recomputations_pending > 0 and increase(kvcanary_requests_recomputed_total[30m]) == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has requests that wait to be recomputed, and recomputes none"
          description: "The pool may never have room for a rerun. Until it has, only the exact checks run."

      # A cause has no series until its first request, so `increase` would miss that one.
      - alert: KVCanarySuspectsNotCleared
        expr: |
          kvcanary_requests_passed_over_total{cause=~"that differed.*"}
          unless kvcanary_requests_passed_over_total == kvcanary_requests_passed_over_total offset 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has served requests {{ $labels.cause }}"
          description: "Their answers may be wrong: kvcanary could not tell a fault from rounding."

      - alert: KVCanaryArrivalsUnverified
        expr: rate(kvcanary_tokens_unverified_total[30m]) > 0.5 * rate(kvcanary_tokens_arrived_total[30m])
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} takes most KV from stores and other engines on trust"
          description: "It lacks the receipts of those who wrote that KV. Give every engine the option 'receipts'."
