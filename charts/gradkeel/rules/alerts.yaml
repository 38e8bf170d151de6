# A Prometheus rule file. The chart wraps it in a PrometheusRule; without the Operator, list it under rule_files.
groups:
  - name: gradkeel
    rules:
      - alert: GradkeelMemoryNearlyFull
        expr: >-
          max by (namespace, training_job, rank, node, gpu)
          (gradkeel_device_memory_used_bytes / gradkeel_device_memory_total_bytes) > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A rank is nearly out of memory.
          description: >-
            Rank {{ $labels.rank }} of {{ $labels.namespace }}/{{ $labels.training_job }} on {{ $labels.node }}
            uses {{ $value | humanizePercentage }} of its memory. The job dashboard shows who holds it.

      - alert: GradkeelMemoryImbalance
        expr: >-
          max by (namespace, training_job)
          (gradkeel_device_memory_used_bytes{kind="gpu"} / gradkeel_device_memory_total_bytes)
          - min by (namespace, training_job)
          (gradkeel_device_memory_used_bytes{kind="gpu"} / gradkeel_device_memory_total_bytes) > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: One GPU of a job is much fuller than another.
          description: >-
            The fullest and the emptiest GPU of {{ $labels.namespace }}/{{ $labels.training_job }} differ by
            {{ $value | humanizePercentage }} of their memory, and the fullest caps the batch size.

      - alert: GradkeelStraggler
        expr: max by (namespace, training_job, rank, node, gpu) (rate(gradkeel_rank_late_seconds_total[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One rank keeps the others waiting.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} waits {{ $value | humanizePercentage }} of the time
            for rank {{ $labels.rank }} on {{ $labels.node }}. Look at its data loader, its GPU's clocks and its node.

      - alert: GradkeelJobStalled
        expr: max by (namespace, training_job) (gradkeel_rank_waiting_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: A job is stuck in a collective.
          description: >-
            Ranks of {{ $labels.namespace }}/{{ $labels.training_job }} have waited {{ $value | humanizeDuration }}
            for another. The job's events name it.

      # Nobody waits when every rank hangs, as on a dead file system, so no timeout would end this. A job that has
      # shrunk to one rank has no collectives left to finish.
      - alert: GradkeelJobIdle
        expr: >-
          sum by (namespace, training_job) (rate(gradkeel_collective_duration_seconds_count[5m])
          unless on (namespace, training_job) gradkeel_world_size == 1) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A job has stopped communicating.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} still runs, but has finished no collective for over
            half an hour.

      # increase() would miss each cause's first restart, and those between two leaders. The sidecars count the
      # same restarts as the operator, also while it is down. A change of size is no fault.
      - alert: GradkeelRestartLoop
        expr: >-
          sum by (namespace, training_job) (
          max by (namespace, training_job, cause) ({__name__=~"gradkeel_(operator_)?restarts_total", cause!="Resized"})
          - max by (namespace, training_job, cause)
          (last_over_time({__name__=~"gradkeel_(operator_)?restarts_total"}[5m] offset 1h))
          or max by (namespace, training_job, cause)
          ({__name__=~"gradkeel_(operator_)?restarts_total", cause!="Resized"})) >= 3
        labels: {severity: warning}
        annotations:
          summary: A job keeps restarting.
          description: >-
            {{ $labels.namespace }}/{{ $labels.training_job }} has restarted {{ $value }} times within an hour.
            Its events give the causes.

      # increase() alone would miss a failure that came before a pod's first scrape.
      - alert: GradkeelCheckpointWriteFailed
        expr: >-
          max by (namespace, training_job) (
          gradkeel_snapshot_failures_total{place="disk"}
          unless last_over_time(gradkeel_snapshot_failures_total[5m] offset 1h)
          or increase(gradkeel_snapshot_failures_total{place="disk"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A job could not write a checkpoint to disk.
          description: >-
            A write of {{ $labels.namespace }}/{{ $labels.training_job }} has failed within the last hour. The job's
            log gives the cause, such as a full volume.

      # A few copies fail whenever a pod is replaced, so only failures that go on count.
      - alert: GradkeelPartnerCopiesFailing
        expr: >-
          max by (namespace, training_job, node)
          (increase(gradkeel_snapshot_failures_total{place="partner"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: A pod's snapshots do not reach its partner.
          description: >-
            Copies from the pod of {{ $labels.namespace }}/{{ $labels.training_job }} on {{ $labels.node }} keep
            failing, so losing that pod would cost more than a step. Look at the sidecars' memory limit and the network.

      - alert: GradkeelOperatorDown
        expr: absent(gradkeel_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gradkeel operator leads.
          description: >-
            Running jobs go on, but none is started or cleaned up, and no pod is replaced. If the operator's pods are
            ready, Prometheus does not scrape them.
