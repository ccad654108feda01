"""`gpuexec rm`: removes ended tasks or jobs, with all that this host keeps of them."""

import argparse

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.batch import Batch


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="ID", help="a task's or a job's id, its start, or a name")
    parser.add_argument("-f", "--force", action="store_true", help="stop one that runs, with no grace")
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    batch = Batch(args.tasks, where_from(args))
    if args.force:
        batch.stop(0, needs_results=False)
    batch.do(lambda handle: handle.remove())
    batch.print_names()
    return batch.exit_code
