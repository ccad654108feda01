"""`gpuexec ps`: this host's tasks, however they were started."""

import argparse
import time
from typing import Any

from executor import cleanup, documents
from executor.cli.flags.master_flags import add_master_flags
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import state_folder
from executor.handles.contract import End
from executor.handles.lookup import names_a_job
from executor.handles.task import TaskHandle
from executor.observer.live import ask_usage
from executor.results.holdings import Holdings
from executor.state.history import History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Cause, Invalid

_PORTS_SHOWN = 4


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="ID", help="only this task, or this job's instances")
    parser.add_argument("-a", "--all", action="store_true", help="ended ones too, with their sizes")
    parser.add_argument("--jobs", action="store_true", help="list the jobs that were submitted from here")
    parser.add_argument(
        "--prometheus", action="store_true", help="print metrics for the node exporter's textfile collector"
    )
    add_json_flag(parser)
    add_master_flags(parser, "a cluster's tasks")


def _results(state_dir: str, task: Summary) -> dict[str, Any]:
    """The exit code is 0 only once the results are in place."""
    if not task.ended:
        return {"results": None, "missing": None, "size": None}
    missing = (handle := TaskHandle(state_dir, task)).missing_results()
    results = "missing" if missing else "coming" if handle.owes_results else None
    is_open = task.exit_code is None or (task.exit_code == 0 and results == "coming")
    return {
        "exit_code": None if is_open else End(task.exit_code or 0, missing).exit_code,
        "results": results,
        "missing": missing and missing.problem,
        "size": Holdings(state_dir, task).kept.size,
    }


def _is_listed_once_ended(state_dir: str, task: Summary) -> bool:
    return not task.is_forgotten or Holdings(state_dir, task).kept.has_output


def _entry(task: Summary, usage: control.TaskUsage | None) -> dict[str, Any]:
    usage = usage or control.TaskUsage(None, None, [])
    samples = [
        {"uuid": s.uuid, "utilization": s.utilization, "memory_used": s.memory_used} for s in usage.gpus
    ]
    entry: dict[str, Any] = documents.plain(task)
    del entry["format"], entry["stamp"], entry["is_forgotten"], entry["folder_is_the_sandbox"]
    return entry | {"cpu_seconds": usage.cpu_seconds, "memory": usage.memory, "gpu_usage": samples}


def _state(task: dict[str, Any]) -> str:
    why = "out of memory" if task["cause"] == Cause.OOM else task["signal"]
    results = task["results"] and f"results {task['results']}"
    facts = (
        (task["exit_code"], why, results)
        if task["ended"]
        else (task["health"], task["idle_since"] and "idle")
    )
    details = ", ".join(map(str, filter(None, facts)))
    return str(task["state"]) + (details and f" ({details})")


def _ports(task: dict[str, Any]) -> str | None:
    shown = [] if task["ended"] else task["published"]
    return ", ".join(shown[:_PORTS_SHOWN] + ["..."] * (len(shown) > _PORTS_SHOWN)) or None


def _row(task: dict[str, Any], with_size: bool) -> tuple[object, ...]:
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
        *([None if task["size"] is None else Size(task["size"])] if with_size else []),
    )


def main(args: argparse.Namespace) -> int:
    if args.master is not None:
        from executor.cli.cluster import list_tasks

        return list_tasks(args)
    if args.jobs or names_a_job(args.task or ""):
        from executor.cli import ps_jobs

        if args.prometheus:
            raise Invalid("--prometheus is for this host's tasks", "Use --json.", EXIT_USAGE)
        (ps_jobs.list_instances if args.task else ps_jobs.list_jobs)(args)
        return 0
    cleanup.recover(state_dir := state_folder())
    history, ended_too = History(state_dir), args.all and not args.prometheus
    wanted = (
        [history.find(args.task)]
        if args.task
        else [t for t in history.all() if not t.ended or (ended_too and _is_listed_once_ended(state_dir, t))]
    )
    usages, silent = ask_usage([task.id for task in wanted if not task.ended], state_dir)
    for task_id in silent:
        log.warning("%s", control.NoAnswer(task_id, ", so its usage is not shown").problem)
    tasks = [_entry(task, usages.get(task.id)) | _results(state_dir, task) for task in wanted]
    if args.prometheus:
        from executor.observer import inventory, metrics

        print(
            metrics.render(state_dir, inventory.read_inventory(args.config, state_dir), wanted, usages),
            end="",
        )
    elif args.json:
        print_json(tasks)
    else:
        headings = ["ID", "NAME", "STATE", "TIME", "CPU", "MEMORY", "GPUS", "GPU USE", "PORTS"]
        with_size = bool(args.all or args.task)
        print_table([*headings, "SIZE"] if with_size else headings, (_row(task, with_size) for task in tasks))
    if args.task and tasks[0]["missing"] and (missing := TaskHandle(state_dir, wanted[0]).missing_results()):
        raise missing
    return 0
