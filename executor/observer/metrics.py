"""The host's metrics, in Prometheus's text format, for `ps --prometheus` and the observer's /metrics."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from executor.observer.inventory import STATES, HostGpus, quarantine_of, state_of
from executor.state import traces
from executor.state.history import LOST, UNKILLABLE, History, Summary
from executor.state.ledger import LAUNCH_BOUNDS, Ledger, Totals
from executor.supervisor.control import TaskUsage
from isolators.errors import Cause, one_line
from isolators.leasing.leases import Leases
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
    "driver_up": "Whether the GPUs can be listed; absent on a host that has none",
    "driver_info": "The versions of the loaded driver and of its CUDA",
    "gpu_info": "What each GPU is",
    "gpu_state": "1 for the state that the GPU is in, and 0 for the others",
    "gpu_quarantined": "Whether a fault has put the GPU in quarantine",
}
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
        if point := traces.last_point(folder):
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
    quarantines, held = Quarantine(state_dir).faults(), Leases(state_dir).holders()
    if host.expects_driver:
        yield "driver_up", {}, int(host.problem is None)
    if host.driver:
        yield "driver_info", {"version": host.driver, "cuda": host.cuda}, 1
    for gpu in host.gpus:
        labels, now = {"gpu": gpu.uuid, "index": gpu.label}, state_of(gpu, quarantines, held)
        yield "gpu_info", labels | {"model": gpu.model, "pci": gpu.pci}, 1
        yield from (("gpu_state", labels | {"state": state}, int(state == now)) for state in STATES)
        yield "gpu_quarantined", labels, int(bool(quarantine_of(gpu, quarantines)))
    if not host.gpus:
        yield from (("gpu_quarantined", {"gpu": uuid, "index": ""}, 1) for uuid in quarantines)


def _quoted(value: object) -> str:
    return '"' + one_line(str(value or "")).replace("\\", "\\\\").replace('"', '\\"') + '"'


def render(state_dir: str, host: HostGpus, tasks: Sequence[Summary], usages: Mapping[str, TaskUsage]) -> str:
    history = History(state_dir)
    samples: list[_Sample] = [("tasks", {}, len(tasks))]
    for task in tasks:
        samples += _of_task(task, usages.get(task.id), history.folder_of(task.id))
    samples += *_of_ledger(Ledger(state_dir).totals()), *_of_gpus(host, state_dir)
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
