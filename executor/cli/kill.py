"""`gpuexec kill`: stops tasks or submitted jobs, and waits for their ends."""

import argparse

from executor import cleanup
from executor.config import state_folder
from executor.job.flags import argument_type, duration
from executor.job.parts import is_job_reference, signal_named
from executor.state import records
from executor.state.history import History
from executor.supervisor import control
from isolators.errors import Failure


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks",
        nargs="+",
        metavar="ID",
        help="a job's or a task's id or its start, a name, or a Mesos task id",
    )
    parser.add_argument("--grace", type=duration, metavar="DURATION", help="by default the task's own")
    parser.add_argument(
        "-s", "--signal", type=argument_type(signal_named), help="only send this to its command"
    )


def _kill_tasks(names: list[str], args: argparse.Namespace) -> None:
    cleanup.sweep(state_dir := state_folder())
    folders = [records.folder_of(state_dir, History(state_dir).find(name).id) for name in names]
    connections = list(map(control.connect, folders))
    grace = None if args.grace is None else float(args.grace)
    for connection in connections:
        control.send(connection, control.Signal(int(args.signal)) if args.signal else control.Stop(grace))
    for connection in connections:
        if (done := control.receive(connection, control.Done)[0]) and done.error:
            raise Failure(done.error, "Try again in a moment.")


def main(args: argparse.Namespace) -> int:
    if tasks := [name for name in args.tasks if not is_job_reference(name)]:
        _kill_tasks(tasks, args)
    if jobs := list(filter(is_job_reference, args.tasks)):
        from executor.cli.jobs import kill_jobs

        return kill_jobs(jobs, args)
    return 0
