# Prometheus alert rules. For the Prometheus Operator, use this file as a PrometheusRule's spec.
groups:
  - name: agent-sandbox
    rules:
      - alert: SandboxControllerHasNoLeader
        expr: absent(leader_election_master_status{name=~".*agent-sandbox.*"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller holds the Lease, so no claim is being served.
      - alert: SandboxControllerIsFailing
        expr: |
          sum by (controller) (rate(controller_runtime_reconcile_errors_total{controller=~"sandbox.*|networkpolicy"}[5m]))
            / sum by (controller) (rate(controller_runtime_reconcile_total{controller=~"sandbox.*|networkpolicy"}[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the reconciles of {{ $labels.controller }} fail. Read its log.
      - alert: SandboxControllerIsBehind
        expr: min_over_time(workqueue_depth{name=~"sandbox.*"}[10m]) > 100 and on (instance) leader_election_master_status == 1
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.name }} queue has held over 100 keys for 10 minutes.
      - alert: SandboxControllerIsTimingOut
        expr: sum by (controller) (increase(controller_runtime_reconcile_timeouts_total{controller=~"sandbox.*|networkpolicy"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Reconciles of {{ $labels.controller }} hang and are cancelled. Its log says where.
      - alert: SandboxControllerLoopIsStalling
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(event_loop_lag_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, and may lose its Lease."
      - alert: SandboxPoolIsEmpty
        expr: |
          agent_sandbox_warmpool_size{sandbox_status="ready"} == 0
            and ignoring (sandbox_status) agent_sandbox_warmpool_desired > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Claims start cold. Run `sandboxctl explain pool/{{ $labels.warmpool_name }}`.
      - alert: SandboxWarmClaimsAreSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (rate(agent_sandbox_claim_controller_startup_latency_ms_bucket{launch_type="warm"}[10m]))) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One warm claim in ten takes over a second.
      - alert: SandboxArchivesAreFailing
        expr: sum by (verb, reason) (increase(agent_sandbox_archive_failures_total[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Archiver pods cannot {{ $labels.verb }} ({{ $labels.reason }}). Run `sandboxctl status -A`.
