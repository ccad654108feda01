"""`gpuexec kill`: stops a task of this host, and waits for its end."""

import argparse
import signal
from contextlib import suppress

from executor.cli.job_flags import argument_type, duration
from executor.config import state_folder
from executor.supervisor import control, records
from executor.supervisor.history import History
from isolators.errors import Failure


def _signal(text: str) -> int:
    with suppress(KeyError, ValueError):
        return (
            signal.Signals(int(text))
            if text.isdecimal()
            else signal.Signals[f"SIG{text.upper().removeprefix('SIG')}"]
        )
    raise ValueError(f"{text!r} is not a signal")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="an id or its start, a name, or a Mesos task id"
    )
    parser.add_argument("--grace", type=duration, metavar="DURATION", help="by default the task's own")
    parser.add_argument("-s", "--signal", type=argument_type(_signal), help="only send this to its processes")


def main(args: argparse.Namespace) -> int:
    records.sweep(state_dir := state_folder())
    folders = [records.folder_of(state_dir, History(state_dir).find(name).id) for name in args.tasks]
    connections = list(map(control.connect, folders))
    grace = None if args.grace is None else float(args.grace)
    for connection in connections:
        control.send(connection, control.Signal(int(args.signal)) if args.signal else control.Stop(grace))
    for connection in connections:
        if (done := control.receive(connection, control.Done)[0]) and done.error:
            raise Failure(done.error, "Try again in a moment.")
    return 0
