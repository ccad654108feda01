"""`gpuexec kill`: stops tasks or submitted jobs, and waits for their ends."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.batch import Batch
from executor.job.flags import argument_type, duration
from executor.job.keys.supervision import signal_named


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
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    batch = Batch(args.tasks, where_from(args))
    if args.signal:
        batch.do(lambda handle: handle.send_signal(int(args.signal)))
    else:
        batch.do(lambda handle: handle.ask_to_stop(None if args.grace is None else float(args.grace)))
        batch.do(lambda handle: handle.await_stop())
    return batch.exit_code
