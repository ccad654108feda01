"""`gpuexec ps`: this host's tasks, however they were started."""

import argparse
import time
from collections.abc import Iterator, Sequence
from typing import Any

from executor import cleanup, documents
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import state_folder
from executor.job.parts import is_job_reference
from executor.state import records
from executor.state.history import History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.child import wait_readable
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Failure, Invalid, one_line

_ANSWER_SECONDS = 2.0
_METRICS = {
    "cpu_seconds_total": ("counter", "CPU time that the task has used"),
    "memory_bytes": ("gauge", "Memory that the task holds"),
    "start_time_seconds": ("gauge", "When the task was created"),
    "gpu_utilization_ratio": ("gauge", "How busy the GPU was at the last sample"),
    "gpu_memory_bytes": ("gauge", "GPU memory in use at the last sample"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="ID", help="only this task, or this job's instances")
    parser.add_argument("-a", "--all", action="store_true", help="recent ones too")
    parser.add_argument("--jobs", action="store_true", help="list the jobs that were submitted from here")
    parser.add_argument(
        "--prometheus", action="store_true", help="print metrics for the node exporter's textfile collector"
    )
    add_json_flag(parser)


def _usages(task_ids: Sequence[str], state_dir: str) -> dict[str, control.TaskUsage]:
    """All are asked before any is awaited, so those that do not answer cost one wait between them."""
    connections, usages, silent = {}, {}, []
    for task_id in task_ids:
        try:
            connection = control.connect(records.folder_of(state_dir, task_id))
            control.send(connection, control.AskUsage())
            connections[task_id] = connection
        except control.NoAnswer:
            silent.append(task_id)
        except (Failure, OSError):
            pass
    deadline = time.monotonic() + _ANSWER_SECONDS
    for task_id, connection in connections.items():
        with connection:
            if not wait_readable(connection.fileno(), deadline - time.monotonic()):
                silent.append(task_id)
            elif isinstance(
                usage := control.receive(connection, control.TaskUsage | control.Done)[0], control.TaskUsage
            ):
                usages[task_id] = usage
    for task_id in silent:
        log.warning("%s", control.NoAnswer(task_id, ", so its usage is not shown").problem)
    return usages


def _entry(task: Summary, usage: control.TaskUsage | None) -> dict[str, Any]:
    usage = usage or control.TaskUsage(None, None, [])
    samples = [
        {"uuid": s.uuid, "utilization": s.utilization, "memory_used": s.memory_used} for s in usage.gpus
    ]
    entry: dict[str, Any] = documents.plain(task)
    del entry["format"], entry["stamp"]
    return entry | {"cpu_seconds": usage.cpu_seconds, "memory": usage.memory, "gpu_usage": samples}


def _label(value: object) -> str:
    return '"' + one_line(str(value or "")).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _samples(task: dict[str, Any]) -> Iterator[tuple[str, str, float | None]]:
    labels = ",".join(f"{key}={_label(task[key])}" for key in ("id", "name", "mesos_task_id"))
    yield "cpu_seconds_total", labels, task["cpu_seconds"]
    yield "memory_bytes", labels, task["memory"]
    yield "start_time_seconds", labels, task["created"]
    for gpu in task["gpu_usage"]:
        with_gpu = f"{labels},gpu={_label(gpu['uuid'])}"
        yield (
            "gpu_utilization_ratio",
            with_gpu,
            None if gpu["utilization"] is None else gpu["utilization"] / 100,
        )
        yield "gpu_memory_bytes", with_gpu, gpu["memory_used"]


def _print_metrics(tasks: list[dict[str, Any]]) -> None:
    print(f"# HELP gpuexec_tasks Tasks that are live\n# TYPE gpuexec_tasks gauge\ngpuexec_tasks {len(tasks)}")
    samples = [sample for task in tasks for sample in _samples(task) if sample[2] is not None]
    for metric, (kind, text) in _METRICS.items():
        print(f"# HELP gpuexec_task_{metric} {text}\n# TYPE gpuexec_task_{metric} {kind}")
        for name, labels, value in samples:
            if name == metric:
                print(f"gpuexec_task_{metric}{{{labels}}} {value}")


def _row(task: dict[str, Any]) -> tuple[object, ...]:
    seconds = max(int((task["ended"] or time.time()) - task["created"]), 0)
    used = [f"{gpu['utilization'] or 0}% {Size(gpu['memory_used'] or 0)}" for gpu in task["gpu_usage"]]
    return (
        task["id"],
        task["mesos_task_id"] or task["name"],
        task["state"] + (f" ({task['exit_code']})" if task["exit_code"] else ""),
        f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        None if task["cpu_seconds"] is None else f"{task['cpu_seconds']:.1f} s",
        None if task["memory"] is None else Size(task["memory"]),
        len(task["gpus"]),
        ", ".join(used) or None,
    )


def main(args: argparse.Namespace) -> int:
    if args.jobs or is_job_reference(args.task or ""):
        from executor.cli import jobs

        if args.prometheus:
            raise Invalid("--prometheus is for this host's tasks", "Use --json.", EXIT_USAGE)
        (jobs.list_instances if args.task else jobs.list_jobs)(args)
        return 0
    cleanup.sweep(state_dir := state_folder())
    history, ended_too = History(state_dir), args.all and not args.prometheus
    wanted = (
        [history.find(args.task)] if args.task else [t for t in history.all() if ended_too or not t.ended]
    )
    usages = _usages([task.id for task in wanted if not task.ended], state_dir)
    tasks = [_entry(task, usages.get(task.id)) for task in wanted]
    if args.prometheus:
        _print_metrics(tasks)
    elif args.json:
        print_json(tasks)
    else:
        print_table(("ID", "NAME", "STATE", "TIME", "CPU", "MEMORY", "GPUS", "GPU USE"), map(_row, tasks))
    return 0
