"""`gpuexec kill`: stops tasks or submitted jobs, and waits for their ends."""

import argparse
import socket
import time
from contextlib import suppress

from executor import cleanup
from executor.cli.references import names_a_job
from executor.config import state_folder
from executor.job.flags import argument_type, duration
from executor.job.parts import signal_named
from executor.state import records
from executor.state.history import History
from executor.supervisor import control
from isolators.base import log
from isolators.base.child import wait_readable
from isolators.errors import Failure

_ASK_SECONDS = 1.0
_QUIET_SECONDS = 5.0
# A supervisor does not answer while it waits for the kernel, or for Docker, to let go of the task.
_CLEAN_UP_SECONDS = 45.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks",
        nargs="+",
        metavar="ID",
        help="a job's or a task's id or its start, a name, JOB.INSTANCE, or a Mesos task id",
    )
    parser.add_argument("--grace", type=duration, metavar="DURATION", help="by default the task's own")
    parser.add_argument(
        "-s", "--signal", type=argument_type(signal_named), help="only send this to its command"
    )


def _await_end(connection: socket.socket, task_id: str, history: History, asked_at: float) -> None:
    """The supervisor bounds the stop itself, and closes the connection at its end. So this only asks it
    now and then whether it is still at work."""
    deadline, has_said = asked_at + control.ANSWER_SECONDS, False
    while not history.is_unkillable(task_id):
        if not wait_readable(connection.fileno(), deadline - time.monotonic()):
            raise control.NoAnswer(task_id, "; it will stop the task if it resumes")
        if control.receive(connection, control.TaskUsage)[0] is None:
            break
        if wait_readable(connection.fileno(), _ASK_SECONDS):
            continue
        if not has_said and time.monotonic() - asked_at > _QUIET_SECONDS:
            has_said = True
            log.warning("waiting for task %s to end; what outlasts its grace gets SIGKILL", task_id)
        with suppress(ConnectionError):
            control.send(connection, control.AskUsage())
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
    if history.is_unkillable(task_id):
        stuck = cleanup.unkillable()
        raise Failure(f"{task_id}: {stuck.problem}", stuck.remedy)


def _await_delivery(connection: socket.socket, task_id: str, asked_at: float) -> None:
    if not wait_readable(connection.fileno(), asked_at + control.ANSWER_SECONDS - time.monotonic()):
        raise control.NoAnswer(task_id, "; it will send the signal if it resumes")
    if (done := control.receive(connection, control.Done)[0]) and done.error:
        raise Failure(done.error, "Try again in a moment.")


def _kill_tasks(names: list[str], args: argparse.Namespace) -> int:
    """One that does not end, or does not answer, spares none of the others."""
    cleanup.sweep(state_dir := state_folder())
    history, failures, connections = History(state_dir), [], {}
    for task_id in dict.fromkeys([history.find(name).id for name in names]):
        try:
            connections[task_id] = control.connect(records.folder_of(state_dir, task_id))
        except Failure as failure:
            if not (isinstance(failure, control.NoAnswer) or history.is_unkillable(task_id)):
                raise
            failures.append(failure if isinstance(failure, control.NoAnswer) else cleanup.unkillable())
    grace, asked_at = None if args.grace is None else float(args.grace), time.monotonic()
    for connection in connections.values():
        with suppress(ConnectionError):
            if args.signal:
                control.send(connection, control.Signal(int(args.signal)))
            else:
                control.send(connection, control.AskUsage())
                control.send(connection, control.Stop(grace))
    for task_id, connection in connections.items():
        try:
            if args.signal:
                _await_delivery(connection, task_id, asked_at)
            else:
                _await_end(connection, task_id, history, asked_at)
        except Failure as failure:
            failures.append(failure)
    for each in failures:
        log.error("%s", each)
    return failures[0].exit_code if failures else 0


def main(args: argparse.Namespace) -> int:
    jobs = list(filter(names_a_job, args.tasks))
    tasks = [name for name in args.tasks if name not in jobs]
    code = _kill_tasks(tasks, args) if tasks else 0
    if jobs:
        from executor.cli.jobs import kill_jobs

        return kill_jobs(jobs, args) or code
    return code
