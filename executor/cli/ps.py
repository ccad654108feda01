"""`gpuexec ps`: this host's tasks, however they were started."""

import argparse
import time
from typing import Any

from executor import cleanup, documents
from executor.cli.master_flags import add_master_flags
from executor.cli.references import names_a_job
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import state_folder
from executor.observer.live import ask_usage
from executor.state.history import History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Cause, Invalid

_PORTS_SHOWN = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="ID", help="only this task, or this job's instances")
    parser.add_argument("-a", "--all", action="store_true", help="recent ones too")
    parser.add_argument("--jobs", action="store_true", help="list the jobs that were submitted from here")
    parser.add_argument(
        "--prometheus", action="store_true", help="print metrics for the node exporter's textfile collector"
    )
    add_json_flag(parser)
    add_master_flags(parser, "a cluster's tasks")


def _entry(task: Summary, usage: control.TaskUsage | None) -> dict[str, Any]:
    usage = usage or control.TaskUsage(None, None, [])
    samples = [
        {"uuid": s.uuid, "utilization": s.utilization, "memory_used": s.memory_used} for s in usage.gpus
    ]
    entry: dict[str, Any] = documents.plain(task)
    del entry["format"], entry["stamp"], entry["is_forgotten"]
    return entry | {"cpu_seconds": usage.cpu_seconds, "memory": usage.memory, "gpu_usage": samples}


def _state(task: dict[str, Any]) -> str:
    why = "out of memory" if task["cause"] == Cause.OOM else task["signal"]
    facts = (task["exit_code"], why) if task["ended"] else (task["health"], task["idle_since"] and "idle")
    details = ", ".join(map(str, filter(None, facts)))
    return str(task["state"]) + (details and f" ({details})")


def _ports(task: dict[str, Any]) -> str | None:
    shown = [] if task["ended"] else task["published"]
    return ", ".join(shown[:_PORTS_SHOWN] + ["..."] * (len(shown) > _PORTS_SHOWN)) or None


def _row(task: dict[str, Any]) -> tuple[object, ...]:
    seconds = max(int((task["ended"] or time.time()) - task["created"]), 0)
    used = [f"{gpu['utilization'] or 0}% {Size(gpu['memory_used'] or 0)}" for gpu in task["gpu_usage"]]
    return (
        task["id"],
        task["mesos_task_id"] or task["name"],
        _state(task),
        f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        None if task["cpu_seconds"] is None else f"{task['cpu_seconds']:.1f} s",
        None if task["memory"] is None else Size(task["memory"]),
        len(task["gpus"]),
        ", ".join(used) or None,
        _ports(task),
    )


def main(args: argparse.Namespace) -> int:
    if args.master is not None:
        from executor.cli.cluster import list_tasks

        return list_tasks(args)
    if args.jobs or names_a_job(args.task or ""):
        from executor.cli import jobs

        if args.prometheus:
            raise Invalid("--prometheus is for this host's tasks", "Use --json.", EXIT_USAGE)
        (jobs.list_instances if args.task else jobs.list_jobs)(args)
        return 0
    cleanup.sweep(state_dir := state_folder())
    history, ended_too = History(state_dir), args.all and not args.prometheus
    wanted = (
        [history.find(args.task)]
        if args.task
        else [t for t in history.all() if not t.ended or (ended_too and not t.is_forgotten)]
    )
    usages, silent = ask_usage([task.id for task in wanted if not task.ended], state_dir)
    for task_id in silent:
        log.warning("%s", control.NoAnswer(task_id, ", so its usage is not shown").problem)
    tasks = [_entry(task, usages.get(task.id)) for task in wanted]
    if args.prometheus:
        from executor.observer import inventory, metrics

        print(
            metrics.render(state_dir, inventory.read_inventory(args.config, state_dir), wanted, usages),
            end="",
        )
    elif args.json:
        print_json(tasks)
    else:
        print_table(
            ("ID", "NAME", "STATE", "TIME", "CPU", "MEMORY", "GPUS", "GPU USE", "PORTS"), map(_row, tasks)
        )
    return 0
