"""`gpuexec stop`: does what `kill` does, as Docker spells it. A task that has ended already is no error."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.batch import Batch
from executor.job.flags import argument_type
from isolators.base.units import LONGEST_SECONDS, Duration


def _grace(text: str) -> Duration:
    return Duration(LONGEST_SECONDS) if text == "-1" else Duration.parse(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="ID", help="as for `kill`")
    parser.add_argument(
        *("-t", "--timeout", "--time"),
        dest="grace",
        type=argument_type(_grace),
        metavar="SECONDS",
        help="until SIGKILL; by default the task's own grace, and -1 for no limit",
    )
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    batch = Batch(args.tasks, where_from(args))
    batch.stop(None if args.grace is None else float(args.grace))
    batch.print_names()
    return batch.exit_code
