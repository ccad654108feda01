"""`gpuexec wait`: waits for tasks or submitted jobs to end, and prints their exit codes."""

import argparse
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from executor import cleanup
from executor.cli.references import names_a_job
from executor.config import state_folder
from executor.state import records
from executor.state.history import UNKILLABLE, History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.child import wait_readable
from isolators.errors import Failure

# A supervisor closes its socket at the task's end. This is for one that is killed, or cannot be reached.
_LOOK_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="a task's or a job's id, its start, or a name"
    )


def _ended(task: Summary, state_dir: str) -> Summary:
    history = History(state_dir)
    with suppress(Failure), control.connect(records.folder_of(state_dir, task.id)) as connection:
        wait_readable(connection.fileno(), None)
    while (latest := history.get(task.id)) and latest.ended is None:
        if latest.state == UNKILLABLE:
            raise cleanup.unkillable()
        records.supervisor_is_gone(state_dir, task.id, _LOOK_SECONDS)
        cleanup.sweep(state_dir)
    if latest is None:
        raise Failure(f"task {task.id} has ended, and is forgotten", "Raise `history` in the config.")
    return latest


def _task_code(task: Summary, state_dir: str) -> int:
    if (code := (ended := _ended(task, state_dir)).exit_code) is None:
        log.warning("task %s: %s", task.id, ended.message)
    return 128 + signal.SIGKILL if code is None else code


def _waiter(name: str, state_dir: str) -> Callable[[], int]:
    """Looks the name up at once, so that a mistyped one is refused before any wait."""
    if not names_a_job(name):
        return partial(_task_code, History(state_dir).find(name), state_dir)
    from executor.cli.jobs import await_end, find_job

    record, number, _ = find_job(name)
    return partial(await_end, record, number)


def main(args: argparse.Namespace) -> int:
    cleanup.sweep(state_dir := state_folder())
    for wait in [_waiter(name, state_dir) for name in args.tasks]:
        print(wait(), flush=True)
    return 0
