"""The host's metrics, in Prometheus's text format, for `ps --prometheus` and the observer's /metrics."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from statistics import median

from executor.handles.job import onlooker, overview
from executor.observer import inventory, series
from executor.observer.inventory import UNKNOWN, HostGpus
from executor.scheduler.protocol import QueueRow
from executor.state import traces
from executor.state.history import LOST, UNKILLABLE, History, Summary
from executor.state.ledger import LAUNCH_BOUNDS, Ledger, Totals
from executor.supervisor.control import TaskUsage
from isolators.errors import Cause, Failure, one_line
from isolators.leasing.quarantine import Quarantine

_FAMILIES = {
    "tasks": "Tasks that are live",
    "task_cpu_seconds_total": "CPU time that the task has used",
    "task_memory_bytes": "Memory that the task holds",
    "task_start_time_seconds": "When the task was created",
    "task_gpu_utilization_ratio": "How busy the GPU was at the last sample",
    "task_gpu_memory_bytes": "GPU memory in use at the last sample",
    "task_gpu_quiet_seconds": "For how long all of the task's GPUs have been under gpu.idle.below",
    "task_idle": "Whether the idle policy has flagged the task",
    "task_unkillable": "Whether a process of the task has outlasted SIGKILL",
    "task_ends_total": "Tasks that have ended, by state and cause",
    "task_launch_seconds": "Until a task's container was up, with any pull or wait for GPUs",
    "config_valid": "Whether the config can be read",
    "driver_up": "Whether the GPUs can be listed; absent on a host that has none",
    "driver_info": "The versions of the loaded driver and of its CUDA",
    "gpu_info": "What each GPU is",
    "gpu_state": "1 for the state that the GPU is in, and 0 for the others",
    "gpu_quarantined": "Whether a fault has put the GPU in quarantine",
    "queue_up": "Whether this machine's schedulers could be asked",
    "queue_jobs": "Jobs with instances that run, that wait for room, or that are held back",
    "queue_tasks": "The instances of those jobs",
    "queue_gpus": "The GPUs that those instances hold or ask for",
    "queue_longest_wait_seconds": "How long ago the oldest job that waits for room was submitted",
    "queue_median_wait_seconds": "The median of that time, over the jobs that wait for room",
}
_GPU_STATES = (
    *("free", "held", "shared", "promised", "occupied", "drained"),
    *("quarantined", "faulty", "partitioned", "not_leasable", UNKNOWN),
)
_HISTOGRAM = "task_launch_seconds"
# These counters are exported from the start, or Prometheus's `increase` would miss their first rise.
_USUAL_ENDS = (
    *("finished task", "killed killed", f"{LOST} {LOST}"),
    *(f"failed {cause}" for cause in Cause if cause is not Cause.KILLED),
)

_Sample = tuple[str, Mapping[str, object], float | None]


def _of_task(task: Summary, usage: TaskUsage | None, folder: str) -> Iterator[_Sample]:
    labels = {"id": task.id, "name": task.name, "mesos_task_id": task.mesos_task_id}
    yield "task_start_time_seconds", labels, task.created
    yield "task_unkillable", labels, int(task.state == UNKILLABLE)
    if task.gpus and task.ended is None:
        yield "task_idle", labels, int(task.idle_since is not None)
        if (point := traces.last_point(folder)) and series.is_fresh(point, time.time()):
            yield "task_gpu_quiet_seconds", labels, point.quiet_seconds
    if usage:
        yield "task_cpu_seconds_total", labels, usage.cpu_seconds
        yield "task_memory_bytes", labels, usage.memory
        for gpu in usage.gpus:
            ratio = None if gpu.utilization is None else gpu.utilization / 100
            yield "task_gpu_utilization_ratio", labels | {"gpu": gpu.uuid}, ratio
            yield "task_gpu_memory_bytes", labels | {"gpu": gpu.uuid}, gpu.memory_used


def _of_ledger(totals: Totals) -> Iterator[_Sample]:
    for key, count in sorted((dict.fromkeys(_USUAL_ENDS, 0) | totals.ends).items()):
        state, _, cause = key.partition(" ")
        yield "task_ends_total", {"state": state, "cause": cause}, count
    bounds = [*map(str, LAUNCH_BOUNDS), "+Inf"]
    counts = list(accumulate(totals.launches.get(bucket, 0) for bucket in range(len(bounds))))
    for bound, count in zip(bounds, counts, strict=True):
        yield f"{_HISTOGRAM}_bucket", {"le": bound}, count
    yield f"{_HISTOGRAM}_sum", {}, round(totals.launch_seconds, 6)
    yield f"{_HISTOGRAM}_count", {}, counts[-1]


def _of_gpus(host: HostGpus, state_dir: str) -> Iterator[_Sample]:
    yield "config_valid", {}, int(host.config_trouble is None)
    if host.expects_driver:
        yield "driver_up", {}, int(host.trouble is None)
    if host.driver:
        yield "driver_info", {"version": host.driver, "cuda": host.cuda}, 1
    for gpu in inventory.listing(host, state_dir):
        labels = {"gpu": gpu["uuid"], "index": gpu["id"]}
        # These two names are older than those of `gpus --json`, and alerts rely on them.
        now = (
            "quarantined" if gpu["quarantined"] else "partitioned" if gpu["state"] == "mig" else gpu["state"]
        )
        yield "gpu_info", labels | {"model": gpu["model"], "pci": gpu["pci"]}, 1
        yield from (("gpu_state", labels | {"state": state}, int(state == now)) for state in _GPU_STATES)
        yield "gpu_quarantined", labels, int(bool(gpu["quarantined"]))
    if not host.gpus:
        yield from (
            ("gpu_quarantined", {"gpu": uuid, "index": ""}, 1) for uuid in Quarantine(state_dir).faults()
        )


def ask_queue(state_dir: str) -> list[QueueRow] | None:
    """Returns the queue's rows, or None if a scheduler cannot be asked."""
    with suppress(Failure), onlooker.schedulers(state_dir) as schedulers:
        return overview.queue_of(schedulers)
    return None


def _of_queue(rows: Sequence[QueueRow] | None) -> Iterator[_Sample]:
    yield "queue_up", {}, int(rows is not None)
    if rows is None:
        return
    for master in dict.fromkeys([None, *(row.master for row in rows)]):
        labels = {"pool": master or "host"}
        groups: dict[str, list[QueueRow]] = {"running": [], "waiting": [], "held_back": []}
        for row in rows:
            if row.master == master:
                groups["held_back" if row.is_held_back else row.state].append(row)
        for state, own in groups.items():
            yield "queue_jobs", labels | {"state": state}, len(own)
            yield "queue_tasks", labels | {"state": state}, sum(row.instances for row in own)
            yield "queue_gpus", labels | {"state": state}, sum(row.instances * row.gpus for row in own)
        waits = [round(max(time.time() - row.since, 0), 3) for row in groups["waiting"]] or [0]
        yield "queue_longest_wait_seconds", labels, max(waits)
        yield "queue_median_wait_seconds", labels, median(waits)


def _quoted(value: object) -> str:
    return '"' + one_line(str(value or "")).replace("\\", "\\\\").replace('"', '\\"') + '"'


def render(
    state_dir: str,
    host: HostGpus,
    queue: Sequence[QueueRow] | None,
    tasks: Sequence[Summary],
    usages: Mapping[str, TaskUsage],
) -> str:
    history = History(state_dir)
    samples: list[_Sample] = [("tasks", {}, len(tasks))]
    for task in tasks:
        samples += _of_task(task, usages.get(task.id), history.folder_of(task.id))
    samples += *_of_ledger(Ledger(state_dir).totals()), *_of_gpus(host, state_dir), *_of_queue(queue)
    lines = {}
    for family, text in _FAMILIES.items():
        kind = "histogram" if family == _HISTOGRAM else "counter" if family.endswith("_total") else "gauge"
        lines[family] = [f"# HELP gpuexec_{family} {text}", f"# TYPE gpuexec_{family} {kind}"]
    for name, labels, value in samples:
        if value is not None:
            pairs = ",".join(f"{key}={_quoted(label)}" for key, label in labels.items())
            family = _HISTOGRAM if name.startswith(_HISTOGRAM) else name
            lines[family].append(f"gpuexec_{name}{pairs and f'{{{pairs}}}'} {value}")
    return "".join(f"{line}\n" for family in lines.values() for line in family)
