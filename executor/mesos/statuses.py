"""Words a task's states as Mesos status updates."""

import os
import time
from collections.abc import Mapping

import msgspec

from executor.backends.launched import Launched
from executor.job.request import Outcome
from executor.mesos.wire import Id, Labels, TaskInfo, TaskStatus
from isolators.errors import Cause, printable

STDERR_FOLLOWS = "; its stderr ends:"
"""Divides the executor's own words in a last message from the end of the task's standard error."""

_MAX_MESSAGE = 4096
_MOST_PORTS_LISTED = 200
_CHECK_FIELDS = {"COMMAND": "exit_code", "HTTP": "status_code", "TCP": "succeeded"}


def status(
    task_id: Id,
    state: str,
    message: str | None = None,
    reason: str | None = None,
    labels: Mapping[str, object] | None = None,
) -> TaskStatus:
    # Mesos reads a UUID's version, and refuses one that has none.
    uuid = bytearray(os.urandom(16))
    uuid[6], uuid[8] = uuid[6] & 0x0F | 0x40, uuid[8] & 0x3F | 0x80
    return TaskStatus(
        task_id=task_id,
        state=state,
        source="SOURCE_EXECUTOR",
        uuid=bytes(uuid),
        timestamp=time.time(),
        message=message and printable(message[:_MAX_MESSAGE]),
        reason=reason,
        labels=Labels.of(labels) if labels else None,
    )


def with_check(update: TaskStatus, task: TaskInfo, value: int | None = None) -> TaskStatus:
    """Adds the status of the task's check, if it has one.

    Mesos wants that in every update of such a task, and empty until there is a result."""
    if task.check is None or (kind := task.check.type) not in _CHECK_FIELDS:
        return update
    result = {} if value is None else {_CHECK_FIELDS[kind]: bool(value) if kind == "TCP" else value}
    return msgspec.structs.replace(update, check_status={"type": kind, kind.lower(): result})


def starting(task_id: Id) -> TaskStatus:
    # Mesos has already written its own lines to both files, and `submit` skips them by these offsets.
    offsets = {f"{name}_offset": os.fstat(fd).st_size for name, fd in (("stdout", 1), ("stderr", 2))}
    return status(task_id, "TASK_STARTING", labels=offsets)


def not_enforced(reasons: Mapping[str, str]) -> str:
    """Returns the sentence that says which of the host's rules are not enforced. `reasons` is by rule."""
    rules = {why: [rule for rule in reasons if reasons[rule] == why] for why in reasons.values()}
    return "not enforced: " + "; ".join(f"{' and '.join(rules[why])}, because {why}" for why in rules)


def running(task_id: Id, container: Launched, unenforced: Mapping[str, str]) -> TaskStatus:
    labels = {}
    why = "the executor's cgroup lacks the controller, or it is not root"
    unenforced = {**unenforced, **dict.fromkeys(container.unenforced_limits, why)}
    if container.gpus:
        labels = {
            "gpus": ",".join(gpu.uuid for gpu in container.gpus),
            "driver": container.driver_version,
            "driver_volume": container.driver_volume,
        }
    if container.forwards:
        labels["published"] = ",".join(map(str, container.forwards[:_MOST_PORTS_LISTED]))
    if unenforced:
        labels["not_enforced"] = ",".join(unenforced)
    return status(task_id, "TASK_RUNNING", not_enforced(unenforced) if unenforced else None, labels=labels)


def terminal(task_id: Id, outcome: Outcome, *, had_started: bool, succeeded: bool) -> TaskStatus:
    state, reason = "TASK_FAILED", None
    if outcome.cause is Cause.KILLED:
        state, reason = "TASK_KILLED", None if had_started else "REASON_TASK_KILLED_DURING_LAUNCH"
    elif outcome.cause is Cause.TASK:
        state = "TASK_FINISHED" if succeeded else "TASK_FAILED"
    elif outcome.cause is Cause.OOM:
        reason = "REASON_CONTAINER_LIMITATION_MEMORY"
    elif not had_started:
        reason = "REASON_TASK_INVALID" if outcome.cause is Cause.INVALID else "REASON_CONTAINER_LAUNCH_FAILED"
    labels: dict[str, object] = {"cause": outcome.cause, "exit_code": outcome.exit_code}
    if outcome.signal:
        labels["signal"] = outcome.signal
    if outcome.by_shutdown:
        labels["shutdown"] = "true"
    if outcome.notes:
        labels["driver_errors"] = len(outcome.notes)
    if outcome.kept:
        labels["kept"] = msgspec.json.encode(outcome.kept).decode()
    if outcome.cpu_seconds is not None:
        labels["cpu_seconds"] = round(outcome.cpu_seconds, 3)
    if outcome.gpu_usage:
        labels["gpu_usage"] = msgspec.json.encode(outcome.gpu_usage).decode()
    notes = f" (the driver reported {'; '.join(outcome.notes)})" if outcome.notes else ""
    tail = f"{STDERR_FOLLOWS}\n{outcome.stderr_tail}" if outcome.stderr_tail else ""
    last = status(task_id, state, outcome.message + notes + tail, outcome.reason or reason, labels)
    return msgspec.structs.replace(last, healthy=outcome.healthy)
