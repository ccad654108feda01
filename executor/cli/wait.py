"""`gpuexec wait`: waits for tasks of this host to end, and prints their exit codes."""

import argparse
import signal
from contextlib import suppress

from executor import cleanup
from executor.cli.references import names_a_job
from executor.config import state_folder
from executor.state import records
from executor.state.history import UNKILLABLE, History, Summary
from executor.supervisor import control
from isolators.base import log
from isolators.base.child import wait_readable
from isolators.errors import EXIT_USAGE, Failure, Invalid

# A supervisor closes its socket at the task's end. This is for one that is killed, or cannot be reached.
_LOOK_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="TASK", help="an id or its start, or a name")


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


def main(args: argparse.Namespace) -> int:
    if job := next(filter(names_a_job, args.tasks), None):
        remedy = f"`gpuexec attach {job}` waits for it, and exits with its code."
        raise Invalid(f"{job} is a submitted job", remedy, EXIT_USAGE)
    cleanup.sweep(state_dir := state_folder())
    for task in [History(state_dir).find(name) for name in args.tasks]:
        if (code := (ended := _ended(task, state_dir)).exit_code) is None:
            log.warning("task %s: %s", task.id, ended.message)
        print(128 + signal.SIGKILL if code is None else code, flush=True)
    return 0
