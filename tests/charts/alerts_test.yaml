# For `promtool test rules`. In each case the job `bad` has the fault, and `good` comes close to it.
rule_files: [../../charts/gradkeel/rules/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: gradkeel_device_memory_used_bytes{namespace="a", training_job="bad", rank="0", node="n", kind="gpu"}
        values: 96x20
      - series: gradkeel_device_memory_total_bytes{namespace="a", training_job="bad", rank="0", node="n", kind="gpu"}
        values: 100x20
      - series: gradkeel_device_memory_used_bytes{namespace="a", training_job="bad", rank="1", node="n", kind="gpu"}
        values: 70x20
      - series: gradkeel_device_memory_total_bytes{namespace="a", training_job="bad", rank="1", node="n", kind="gpu"}
        values: 100x20
      # A smaller GPU that is as full, and a CPU rank, are no imbalance.
      - series: gradkeel_device_memory_used_bytes{namespace="a", training_job="good", rank="0", kind="gpu"}
        values: 94x20
      - series: gradkeel_device_memory_total_bytes{namespace="a", training_job="good", rank="0", kind="gpu"}
        values: 100x20
      - series: gradkeel_device_memory_used_bytes{namespace="a", training_job="good", rank="1", kind="gpu"}
        values: 40x20
      - series: gradkeel_device_memory_total_bytes{namespace="a", training_job="good", rank="1", kind="gpu"}
        values: 50x20
      - series: gradkeel_device_memory_used_bytes{namespace="a", training_job="good", rank="2", kind="cpu"}
        values: 1x20
      - series: gradkeel_device_memory_total_bytes{namespace="a", training_job="good", rank="2", kind="cpu"}
        values: 100x20
    alert_rule_test:
      - {alertname: GradkeelMemoryNearlyFull, eval_time: 4m}
      - alertname: GradkeelMemoryNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad, rank: "0", node: "n"}
            exp_annotations:
              summary: A rank is nearly out of memory.
              description: Rank 0 of a/bad on n uses 96% of its memory. The job dashboard shows who holds it.
      - {alertname: GradkeelMemoryImbalance, eval_time: 14m}
      - alertname: GradkeelMemoryImbalance
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info, namespace: a, training_job: bad}
            exp_annotations:
              summary: One GPU of a job is much fuller than another.
              description: >-
                The fullest and the emptiest GPU of a/bad differ by 26% of their memory, and the fullest caps the
                batch size.

  - interval: 1m
    input_series:
      - series: gradkeel_rank_late_seconds_total{namespace="a", training_job="bad", rank="3", node="n"}
        values: 0+30x30
      # A checkpoint of three minutes.
      - series: gradkeel_rank_late_seconds_total{namespace="a", training_job="good", rank="0"}
        values: 0+1x10 70 130 190+1x17
    alert_rule_test:
      - {alertname: GradkeelStraggler, eval_time: 14m}
      - alertname: GradkeelStraggler
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad, rank: "3", node: "n"}
            exp_annotations:
              summary: One rank keeps the others waiting.
              description: >-
                a/bad waits 50% of the time for rank 3 on n. Look at its data loader, its GPU's clocks and its node.

  - interval: 1m
    input_series:
      - series: gradkeel_rank_waiting_seconds{namespace="a", training_job="bad", rank="0"}
        values: 0+60x10
      - series: gradkeel_rank_waiting_seconds{namespace="a", training_job="bad", rank="1"}
        values: 0x10
      - series: gradkeel_rank_waiting_seconds{namespace="a", training_job="good", rank="0"}
        values: 200x10
      - series: gradkeel_rank_waiting_seconds{namespace="a", training_job="good", rank="1"}
        values: 200x10
    alert_rule_test:
      - {alertname: GradkeelJobStalled, eval_time: 5m}
      - alertname: GradkeelJobStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, training_job: bad}
            exp_annotations:
              summary: A job is stuck in a collective.
              description: Ranks of a/bad have waited 6m 0s for another. The job's events name it.

  - interval: 1m
    input_series:
      - series: gradkeel_collective_duration_seconds_count{namespace="a", training_job="bad", op="allreduce"}
        values: 0+9x5 45x45
      - series: gradkeel_collective_duration_seconds_count{namespace="a", training_job="good", op="allreduce"}
        values: 0+1x50
      - series: gradkeel_collective_duration_seconds_count{namespace="a", training_job="good", op="broadcast"}
        values: 1x50
      - series: gradkeel_collective_duration_seconds_count{namespace="a", training_job="finished", op="allreduce"}
        values: 0+9x5 45 45 stale
      - series: gradkeel_collective_duration_seconds_count{namespace="a", training_job="shrunk", op="allreduce"}
        values: 0+9x5 45x45
      - series: gradkeel_world_size{namespace="a", training_job="shrunk"}
        values: 2x5 1x45
      - series: gradkeel_world_size{namespace="a", training_job="bad"}
        values: 2x51
    alert_rule_test:
      - {alertname: GradkeelJobIdle, eval_time: 35m}
      - alertname: GradkeelJobIdle
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad}
            exp_annotations:
              summary: A job has stopped communicating.
              description: a/bad still runs, but has finished no collective for over half an hour.

  - interval: 1m
    input_series:
      # Each series starts at its first restart. The second replica takes over, with the same count.
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="bad", cause="Hang", instance="first"}
        values: _ _ 1x4 2x3 stale
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="bad", cause="Hang", instance="second"}
        values: _x10 2x4 3x120
      # Three as well, but over more than an hour.
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="good", cause="Hang", instance="second"}
        values: _x12 1x30 2x40 3x60
    alert_rule_test:
      - {alertname: GradkeelRestartLoop, eval_time: 14m}
      - alertname: GradkeelRestartLoop
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad}
            exp_annotations:
              summary: A job keeps restarting.
              description: a/bad has restarted 3 times within an hour. Its events give the causes.
      - {alertname: GradkeelRestartLoop, eval_time: 90m}

  - interval: 1m
    input_series:
      # In place. The operator is down after the first restart, and every pod reports the job's total.
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="bad", cause="Hang", instance="first"}
        values: _ 1x2 stale
      - series: gradkeel_restarts_total{namespace="a", training_job="bad", cause="Hang", instance="pod-0"}
        values: _ 1x4 2x4 3x120
      - series: gradkeel_restarts_total{namespace="a", training_job="bad", cause="Hang", instance="pod-1"}
        values: _ 1x4 2x4 3x120
      # Two faults that both parties count, and many changes of size.
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="good", cause="Hang", instance="first"}
        values: _ 2x120
      - series: gradkeel_restarts_total{namespace="a", training_job="good", cause="Hang", instance="pod-2"}
        values: _ 2x120
      - series: gradkeel_operator_restarts_total{namespace="a", training_job="good", cause="Resized", instance="first"}
        values: 1+1x120
      - series: gradkeel_restarts_total{namespace="a", training_job="good", cause="Resized", instance="pod-2"}
        values: 1+1x120
    alert_rule_test:
      - {alertname: GradkeelRestartLoop, eval_time: 10m}
      - alertname: GradkeelRestartLoop
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad}
            exp_annotations:
              summary: A job keeps restarting.
              description: a/bad has restarted 3 times within an hour. Its events give the causes.
      - {alertname: GradkeelRestartLoop, eval_time: 90m}

  - interval: 1m
    input_series:
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="bad", place="disk"}
        values: 0x69 1x130
      # Its write fails before its first scrape.
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="early", place="disk"}
        values: 1x200
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="good", place="disk"}
        values: 0x200
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="good", place="partner"}
        values: 1+1x200
    alert_rule_test:
      - alertname: GradkeelCheckpointWriteFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: early}
            exp_annotations:
              summary: A job could not write a checkpoint to disk.
              description: >-
                A write of a/early has failed within the last hour. The job's log gives the cause, such as a full volume.
      - {alertname: GradkeelCheckpointWriteFailed, eval_time: 65m}
      - alertname: GradkeelCheckpointWriteFailed
        eval_time: 71m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad}
            exp_annotations:
              summary: A job could not write a checkpoint to disk.
              description: >-
                A write of a/bad has failed within the last hour. The job's log gives the cause, such as a full volume.
      - {alertname: GradkeelCheckpointWriteFailed, eval_time: 135m}

  - interval: 1m
    input_series:
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="bad", node="n", place="partner"}
        values: 0+3x30 90x30
      # Its partner takes five minutes to be replaced.
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="good", node="n", place="partner"}
        values: 0x5 3+3x4 15x50
      - series: gradkeel_snapshot_failures_total{namespace="a", training_job="good", node="n", place="disk"}
        values: 0+1x60
    alert_rule_test:
      - {alertname: GradkeelPartnerCopiesFailing, eval_time: 18m}
      - alertname: GradkeelPartnerCopiesFailing
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, training_job: bad, node: "n"}
            exp_annotations:
              summary: A pod's snapshots do not reach its partner.
              description: >-
                Copies from the pod of a/bad on n keep failing, so losing that pod would cost more than a step. Look at
                the sidecars' memory limit and the network.
      - {alertname: GradkeelPartnerCopiesFailing, eval_time: 45m}

  - interval: 1m
    input_series:
      # A takeover, and then a replica that is up but never leads.
      - series: gradkeel_operator_leader{instance="first"}
        values: 1x3 stale
      - series: gradkeel_operator_leader{instance="second"}
        values: 0x4 1x5 0x10
    alert_rule_test:
      - {alertname: GradkeelOperatorDown, eval_time: 10m}
      - alertname: GradkeelOperatorDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gradkeel operator leads.
              description: >-
                Running jobs go on, but none is started or cleaned up, and no pod is replaced. If the operator's pods are
                ready, Prometheus does not scrape them.
