# A Prometheus rule file. For the Prometheus Operator, it is the `spec` of a PrometheusRule.
# `max by` keeps an alert's identity when another replica takes the lead.
groups:
  - name: nodemesh
    rules:
      - alert: NodemeshNoLeader
        expr: absent(nodemesh_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No operator leads. Meshes keep running, but nothing changes or is reported.
      - alert: NodemeshClusterStalled
        expr: max by (namespace, cluster) (nodemesh_cluster_stalled) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The spec of {{ $labels.namespace }}/{{ $labels.cluster }} cannot be accepted.
      - alert: NodemeshClusterNotReady
        expr: max by (namespace, cluster) (nodemesh_cluster_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cluster {{ $labels.namespace }}/{{ $labels.cluster }} is not Ready.
      - alert: NodemeshNodesFailing
        expr: max by (namespace, cluster) (nodemesh_cluster_nodes{phase="Error"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nodes of {{ $labels.namespace }}/{{ $labels.cluster }} are in Error.
      - alert: NodemeshNodesUnreachable
        expr: max by (namespace, cluster) (nodemesh_cluster_nodes_unreachable) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Agents of {{ $labels.namespace }}/{{ $labels.cluster }} are not connected.
      - alert: NodemeshUpgradesHalted
        expr: max by (namespace, cluster) (nodemesh_cluster_upgrades_halted) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An agent of {{ $labels.namespace }}/{{ $labels.cluster }} failed to upgrade.
      - alert: NodemeshLeaveOwed
        expr: max by (namespace, cluster) (nodemesh_cluster_leaves_owed) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: Hosts have yet to leave {{ $labels.namespace }}/{{ $labels.cluster }}.
      - alert: NodemeshOutOfMemory
        # The second part finds a kill that came before the instance's first scrape.
        expr: >-
          max by (namespace, service, instance_id) (increase(nodemesh_workload_out_of_memory_kills_total[15m])) > 0
          or max by (namespace, service, instance_id) (nodemesh_workload_out_of_memory_kills_total) > 0
          unless max by (namespace, service, instance_id) (last_over_time(nodemesh_workload_out_of_memory_kills_total[1d] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: An instance of {{ $labels.namespace }}/{{ $labels.service }} ran out of memory.
      - alert: NodemeshJobFailed
        expr: max by (namespace, nodejob) (nodemesh_job_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.namespace }}/{{ $labels.nodejob }} has failed.
      - alert: NodemeshJobOverdue
        expr: max by (namespace, nodejob) (nodemesh_job_overdue) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.namespace }}/{{ $labels.nodejob }} has not run on its schedule.
      - alert: NodemeshRepeatedDrift
        expr: sum(increase(nodemesh_drifts_total[1h])) > 10
        labels: {severity: info}
        annotations:
          summary: Something keeps undoing the agents' work. The Nodes' Events say what.
      - alert: NodemeshReconcileErrors
        expr: sum(rate(nodemesh_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile. See its log.
      - alert: NodemeshCertificateExpiring
        expr: min by (certificate) (nodemesh_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.certificate }} certificate ends within 14 days.
