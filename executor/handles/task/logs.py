"""Prints the logs of a task of this host."""

import os
from collections.abc import Iterator

from executor import cleanup
from executor.handles.contract import Absent, LogChoice
from executor.handles.logs.follower import LogFollower
from executor.handles.logs.names import EXECUTORS_LOG, STREAMS, Log, log_of, runs_with_logs
from executor.handles.task.files import folder_beneath
from executor.state import records
from executor.state.history import Summary
from isolators.base.child import wait_readable
from isolators.errors import EXIT_USAGE, Invalid

_CHUNK = 1 << 16
# A write wakes the follower at once. It looks this often for the task's end, and for files in other folders.
_LOOK_SECONDS = 0.25


def _logs(task: Summary, choice: LogChoice) -> Iterator[Log]:
    if choice.is_executors:
        yield EXECUTORS_LOG
    elif not task.processes:
        yield from map(log_of, STREAMS)
    else:
        for process in [choice.process] if choice.process else task.processes:
            yield from (
                log_of(name, process, run) for run in runs_with_logs(task, process) for name in STREAMS
            )


def are_complete(task_id: str, state_dir: str) -> bool:
    """Says whether the logs are complete. They are once the supervisor has left, even if clean-up must
    wait."""
    return task_id not in records.live_ids(state_dir) or records.supervisor_is_gone(state_dir, task_id)


def check_are_kept(task: Summary) -> None:
    if task.is_forgotten and task.ended:
        raise Absent("the task's logs went when it ended, because of --rm", "Leave that out to keep them.")


def show(state_dir: str, task: Summary, choice: LogChoice) -> None:
    if choice.process and choice.process not in task.processes:
        remedy = f"It has: {', '.join(task.processes) or 'none'}."
        raise Invalid(f"the task has no process {choice.process!r}", remedy, EXIT_USAGE)
    if not choice.is_executors:
        check_are_kept(task)
    with folder_beneath(task, ()) as top:
        follower = LogFollower(top, task.output_offsets)
        if choice.tail is not None:
            for log in _logs(task, choice):
                follower.skip_to_last(log, choice.tail)
        while True:
            is_over = not choice.follows or are_complete(task.id, state_dir)
            for log in _logs(task, choice):
                follower.show(log)
            if is_over:
                return
            if wait_readable(follower.changes, _LOOK_SECONDS):
                os.read(follower.changes, _CHUNK)
            else:
                cleanup.recover(state_dir)
