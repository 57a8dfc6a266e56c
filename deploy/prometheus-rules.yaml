# docs/runbook.md has an entry for each alert. Every node reports the same values for a job, so the
# rules fold them by `job` and `namespace`, the labels that tell one deployment from another.
groups:
  - name: solocron
    rules:
      - alert: SolocronJobFailing
        expr: max by (namespace, job, name) (solocron_job_failing) == 1
        for: 1m
        labels: { severity: warning }
        annotations: { summary: "The last run of {{ $labels.name }} did not succeed." }
      - alert: SolocronJobOverdue
        expr: max by (namespace, job, name) (solocron_job_overdue) == 1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.name }} is due, and no node starts it." }
      - alert: SolocronJobPaused
        expr: max by (namespace, job, name) (solocron_job_paused) == 1
        for: 24h
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.name }} has been paused for a day." }
      - alert: SolocronTicksMissed
        expr: sum by (namespace, job) (increase(solocron_outcomes_total{outcome="missed"}[15m])) > 0
        labels: { severity: warning }
        annotations: { summary: Ticks were recorded as missed. }
      - alert: SolocronLeasesLost
        expr: increase(solocron_leases_lost_total[15m]) > 0
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} could not renew a lease, and stopped its attempt." }
      - alert: SolocronClaimsUnknown
        expr: increase(solocron_claims_total{result="unknown"}[5m]) + ignoring (result) increase(solocron_grants_too_late_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The claims of {{ $labels.instance }} are not confirmed in time." }
      - alert: SolocronStoreDown
        expr: solocron_store_up == 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot reach the store." }
      - alert: SolocronJobListBroken
        expr: solocron_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} runs an old job list, because the new one is broken." }
      - alert: SolocronAbsent
        expr: absent(solocron_store_up)
        for: 5m
        labels: { severity: critical }
        annotations: { summary: No node is being scraped. }
