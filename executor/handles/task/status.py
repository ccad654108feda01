"""Describes this host's tasks for `ps`, however they were started."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from executor import documents
from executor.handles.contract import Measurements, Status, outcome_fields
from executor.handles.task.live import ask_usage, is_supervised
from executor.results.delivery import TaskOutput
from executor.results.holdings import Holdings
from executor.state.history import History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.units import Size, clock
from isolators.errors import Cause, Failure
from isolators.leasing.leases import Leases

_PORTS_SHOWN = 4
_HEADINGS = "ID", "NAME", "STATE", "TIME", "CPU", "MEMORY", "GPUS", "GPU USE", "PORTS"
_INTERNAL = (
    *("format", "stamp", "is_forgotten", "failed_process"),
    *("folder_is_the_sandbox", "volumes_in_sandbox", "sandbox_path"),
)


def missing_results(state_dir: str, task_id: str) -> Failure | None:
    """Says which of a task's results have failed to come. Results that may yet come are not missing."""
    output = TaskOutput(state_dir, task_id)
    # The supervisor is looked for first, because a supervisor that has left has recorded all that it will.
    may_still_copy, delivery = is_supervised(state_dir, task_id), output.delivery()
    if delivery is None or delivery.is_complete or (may_still_copy and not delivery.missing):
        return None
    return output.failure(delivery)


def _results(state_dir: str, task: Summary) -> dict[str, Any]:
    if not task.ended:
        return {"results": None, "missing": None, "size": None}
    missing, delivery = missing_results(state_dir, task.id), TaskOutput(state_dir, task.id).delivery()
    owes_results = delivery is not None and not delivery.is_complete
    outcome = outcome_fields(task.exit_code, missing, owes_results=owes_results)
    return outcome | {"size": Holdings(state_dir, task).kept.size}


def _is_listed_once_ended(state_dir: str, task: Summary) -> bool:
    return not task.is_forgotten or Holdings(state_dir, task).kept.has_output


def entry_of(state_dir: str, task: Summary, usage: control.TaskUsage | None = None) -> dict[str, Any]:
    """Returns the task's entry in `ps --json`."""
    usage = usage or control.TaskUsage(None, None, [])
    samples = [
        {"uuid": s.uuid, "utilization": s.utilization, "memory_used": s.memory_used} for s in usage.gpus
    ]
    entry: dict[str, Any] = documents.plain(task)
    for internal in _INTERNAL:
        del entry[internal]
    if task.state == "starting" and Leases(state_dir).is_waiting(task.id):
        entry["state"] = "waiting"
    entry |= {"cpu_seconds": usage.cpu_seconds, "memory": usage.memory, "gpu_usage": samples}
    return entry | _results(state_dir, task)


def state_in_words(task: Mapping[str, Any]) -> str:
    """Returns the STATE column of `ps` for an entry, such as `failed (137, out of memory)`."""
    why = "out of memory" if task["cause"] == Cause.OOM else task["signal"]
    results = task["results"] and f"results {task['results']}"
    facts = (
        (task["exit_code"], why, results)
        if task["ended"]
        else (task["health"], task["idle_since"] and "idle")
    )
    details = ", ".join(map(str, filter(None, facts)))
    return f"{task['state']} ({details})" if details else str(task["state"])


def _ports(task: dict[str, Any]) -> str | None:
    shown = [] if task["ended"] else task["published"]
    if len(shown) > _PORTS_SHOWN:
        shown = [*shown[:_PORTS_SHOWN], "..."]
    return ", ".join(shown) or None


def _row(task: dict[str, Any], with_size: bool) -> tuple[object, ...]:
    used = [f"{gpu['utilization'] or 0}% {Size(gpu['memory_used'] or 0)}" for gpu in task["gpu_usage"]]
    return (
        task["id"],
        task["mesos_task_id"] or task["name"],
        state_in_words(task),
        clock((task["ended"] or time.time()) - task["created"]),
        None if task["cpu_seconds"] is None else f"{task['cpu_seconds']:.1f} s",
        None if task["memory"] is None else Size(task["memory"]),
        len(task["gpus"]),
        ", ".join(used) or None,
        _ports(task),
        *([None if task["size"] is None else Size(task["size"])] if with_size else []),
    )


def _status(state_dir: str, tasks: Sequence[Summary], *, with_size: bool) -> Status:
    usages, silent = ask_usage([task.id for task in tasks if not task.ended], state_dir)
    for task_id in silent:
        log.warning("%s", control.NoAnswer(task_id, ", so its usage is not shown").problem)
    entries = [entry_of(state_dir, task, usages.get(task.id)) for task in tasks]
    headings = (*_HEADINGS, "SIZE") if with_size else _HEADINGS
    rows = (_row(entry, with_size) for entry in entries)
    return Status(entries, headings, rows, measurements=Measurements(tasks, usages))


def of_one(state_dir: str, task: Summary) -> Status:
    missing = missing_results(state_dir, task.id) if task.ended else None
    return _status(state_dir, [task], with_size=True)._replace(missing=missing)


def of_all(state_dir: str, *, ended_too: bool) -> Status:
    tasks = [
        task
        for task in History(state_dir).all()
        if not task.ended or (ended_too and _is_listed_once_ended(state_dir, task))
    ]
    return _status(state_dir, tasks, with_size=ended_too)
