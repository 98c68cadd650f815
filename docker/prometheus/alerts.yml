# docs/operations.md says what to do at each.
groups:
  - name: jetfarm
    rules:
      - alert: JetfarmNoDispatcher
        expr: absent(jetfarm_ready{job="dispatcher"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No dispatcher is ready, so no job starts."}

      - alert: JetfarmNoGateway
        expr: absent(jetfarm_ready{job="gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No gateway is ready, so the API is down."}

      - alert: JetfarmNoLedger
        expr: absent(jetfarm_ready{job="ledger"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "No ledger is ready, so nothing is billed or removed."}

      - alert: JetfarmRoleNotReady
        expr: jetfarm_ready == 0 or up{job=~"dispatcher|gateway|ledger|worker"} == 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.job }} at {{ $labels.instance }} is not ready."}

      - alert: JetfarmNoWorker
        expr: >-
          sum by (model) (jetfarm_queue_jobs) > 0
          unless sum by (model) (jetfarm_workers{state="serving"}) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Jobs wait for {{ $labels.model }}, and no worker serves it."}

      - alert: JetfarmTooFewWorkers
        expr: max by (model) (jetfarm_desired_workers) > sum by (model) (jetfarm_workers{state="serving"})
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} needs {{ $value }} workers, and has fewer."}

      - alert: JetfarmInteractiveJobsWait
        expr: >-
          max by (model) (jetfarm_queue_age_seconds{priority="interactive"}) > 30
          and sum by (model) (jetfarm_workers{state="serving"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Interactive jobs for {{ $labels.model }} wait {{ $value | humanizeDuration }}."}

      - alert: JetfarmJobsFail
        expr: >-
          sum by (model) (rate(jetfarm_results_total{status="error"}[5m]))
          / sum by (model) (rate(jetfarm_results_total{status!="cancelled"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the jobs for {{ $labels.model }} fail."}

      - alert: JetfarmRequestsFail
        expr: >-
          sum(rate(jetfarm_gateway_requests_total{status=~"5.."}[5m]))
          / sum(rate(jetfarm_gateway_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the API's requests get a 5xx."}

      - alert: JetfarmWorkersDie
        expr: max(increase(jetfarm_dispatcher_lapses_total[15m])) >= 3
        labels: {severity: warning}
        annotations: {summary: "Workers keep going silent without draining."}

      - alert: JetfarmBillingIsBehind
        expr: max(jetfarm_ledger_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A result has waited {{ $value | humanizeDuration }} for its bill."}

      - alert: JetfarmStreamIsFilling
        expr: max by (stream) (jetfarm_stream_fill_ratio) > 0.8
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The stream of {{ $labels.stream }} is {{ $value | humanizePercentage }} full."}

      - alert: JetfarmKeysAreStale
        expr: jetfarm_gateway_keys_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The gateway at {{ $labels.instance }} cannot see revocations or new keys."}

      - alert: JetfarmDeadLetters
        expr: delta(max(jetfarm_dead_letters)[15m:1m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A producer sends messages that are not jobs."}
