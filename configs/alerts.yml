# Alerts for Prometheus, on the metrics of `gpuexec observer` or `gpuexec ps --prometheus`.
# Name this file under rule_files in prometheus.yml.
groups:
  - name: gpuexec
    rules:
      - alert: GpuOutOfUse
        expr: gpuexec_gpu_state{state=~"quarantined|faulty"} == 1
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.index }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "`gpuexec doctor` names the fault. Reset or replace the GPU, then run `gpuexec gpus clear`."

      - alert: GpuDriverDown
        expr: gpuexec_driver_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No GPU task can start on {{ $labels.instance }}"
          description: "`gpuexec doctor` says why."

      - alert: GpuConfigBroken
        expr: gpuexec_config_valid == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No task can start on {{ $labels.instance }}, because its config cannot be read"
          description: "`gpuexec config check` says why."

      - alert: GpuSchedulerDown
        expr: gpuexec_queue_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler on {{ $labels.instance }} does not answer, so no waiting job starts"
          description: "`gpuexec queue` says what to do."

      - alert: GpuTaskUnkillable
        expr: gpuexec_task_unkillable == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Task {{ $labels.id }} on {{ $labels.instance }} cannot be killed, and keeps any GPUs that it has"
          description: "Look in `dmesg` for a driver or a network filesystem that is stuck."

      - alert: GpuHeldButIdle
        expr: gpuexec_task_idle == 1 or gpuexec_task_gpu_quiet_seconds > 2 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Task {{ $labels.id }} on {{ $labels.instance }} holds GPUs and does not use them"
          description: "Ask its owner, or let gpu.idle in the config stop such tasks."

      # A host's queue is compared with that host's GPUs, and a cluster's queue with those of every host. If one
      # Prometheus watches several clusters, put the label that tells them apart in the last `on ()`.
      - alert: GpusIdleWhileJobsWait
        expr: >
          (
            sum by (instance) (gpuexec_gpu_state{state=~"free|promised"}) > 0
            or count by (instance) (gpuexec_task_gpu_quiet_seconds > 600)
          ) and on (instance) gpuexec_queue_gpus{pool="host", state="waiting"} > 0
          or
          (
            sum by (instance) (gpuexec_gpu_state{state=~"free|promised"}) > 0
            or count by (instance) (gpuexec_task_gpu_quiet_seconds > 600)
          ) and on () gpuexec_queue_gpus{pool!="host", state="waiting"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPUs on {{ $labels.instance }} have been idle for half an hour while jobs wait for GPUs"
          description: "`gpuexec queue` says why each job waits. With deadlines, small jobs can use room that is kept for a large one."

      - alert: GpuHostFailsTasks
        expr: sum without (state, cause) (increase(gpuexec_task_ends_total{cause=~"host|lost"}[30m])) > 4
        labels: {severity: warning}
        annotations:
          summary: "Tasks on {{ $labels.instance }} keep ending through no fault of their own"
          description: "`gpuexec ps --all --json` has each one's message."

      - alert: GpuLaunchesSlow
        expr: histogram_quantile(0.5, rate(gpuexec_task_launch_seconds_bucket[1h])) > 60
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Half of the launches on {{ $labels.instance }} take over a minute"
          description: "They are pulling images or waiting for GPUs."
